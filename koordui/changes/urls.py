from django.urls import URLPattern

cluster_pages: list[URLPattern] = []
cluster_api: list[URLPattern] = []

"""Django settings, all from the environment. docs/settings.md lists the variables."""

import logging
import re
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

import django_stubs_ext
import platformdirs

from koordui import connections, logs
from koordui import environment as env

django_stubs_ext.monkeypatch()

PACKAGE_DIR = Path(__file__).parent
DATA_DIR = env.folder(Path(env.text("KOORDUI_DATA_DIR", platformdirs.user_data_dir("koordui"))))
SECRET_KEY = env.text("KOORDUI_SECRET_KEY") or env.stored_secret(DATA_DIR / "secret-key")

# Clusters

KUBECONFIG = env.text("KOORDUI_KUBECONFIG") or env.text("KUBECONFIG", "~/.kube/config")
CONTEXTS = env.names("KOORDUI_CONTEXTS")
KOORDINATOR_NAMESPACE = env.text("KOORDUI_KOORDINATOR_NAMESPACE", "koordinator-system")
DECORATORS = env.names("KOORDUI_DECORATORS")
NODE_WRITES_PER_SECOND = max(env.number("KOORDUI_NODE_WRITES_PER_SECOND", 200.0), 0)
TICK_SECONDS = max(env.number("KOORDUI_TICK_SECONDS", 1.0), 0.05)
LEASE_SECONDS = max(env.number("KOORDUI_LEASE_SECONDS", 15.0), 1)
ADMIN_PASSWORD = env.text("KOORDUI_ADMIN_PASSWORD")

# Address and transport security

_public = urlsplit(env.web_address("KOORDUI_URL"))
LINK_URL = _public.geturl().rstrip("/")
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]", *env.names("KOORDUI_ALLOWED_HOSTS")]
if _public.hostname:
    ALLOWED_HOSTS.append(_public.hostname)
    CSRF_TRUSTED_ORIGINS = [f"{_public.scheme}://{_public.netloc}"]
# A Host header has an IPv6 address in brackets.
ALLOWED_HOSTS = [f"[{host}]" if host.count(":") > 1 and "[" not in host else host for host in ALLOWED_HOSTS]
_prefix = _public.path.rstrip("/")
FORCE_SCRIPT_NAME = _prefix or None
SESSION_COOKIE_PATH = CSRF_COOKIE_PATH = _prefix or "/"
SESSION_COOKIE_NAME = "koordui_session"
CSRF_COOKIE_NAME = "koordui_csrf"
if _public.scheme == "https":
    SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    SECURE_SSL_REDIRECT = SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = True
    SECURE_SSL_HOST = _public.netloc
    SECURE_REDIRECT_EXEMPT = [f"^{re.escape(f'{_prefix}/healthz'[1:])}$"]
    SECURE_HSTS_SECONDS = 365 * 24 * 3600
    SECURE_HSTS_INCLUDE_SUBDOMAINS = SECURE_HSTS_PRELOAD = True
TRUSTED_PROXIES = env.number("KOORDUI_TRUSTED_PROXIES", 0)
DATA_UPLOAD_MAX_MEMORY_SIZE = 16 * 2**20

CONTENT_SECURITY_POLICY = {
    "DIRECTIVES": {
        "default-src": ["'self'"],
        "style-src": ["'self'", "'unsafe-inline'"],  # Plotly and the usage bars set styles inline.
        "img-src": ["'self'", "data:"],
        "object-src": ["'none'"],
        "base-uri": ["'none'"],
        "frame-ancestors": ["'none'"],
    }
}

# Django

INSTALLED_APPS = [
    "koordui.notifications",
    "koordui.overview",
    "koordui.usage",
    "noderesources",
    "quotas",
    "koordui.changes",
    "koordui.accounts",
    "koordui.web",
    "koordui.cluster",
    "koordui.audit",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.humanize",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "allauth",
    "allauth.account",
    "allauth.socialaccount",
    "allauth.socialaccount.providers.openid_connect",
    "django_filters",
    "django_htmx",
    "rest_framework",
    "drf_spectacular",
    "drf_spectacular_sidecar",
]
MIDDLEWARE = [
    "koordui.web.middleware.log_request",
    "koordui.web.middleware.admit_probes",
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "csp.middleware.CSPMiddleware",
    "koordui.web.middleware.check_url_and_never_cache",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "koordui.web.middleware.SignInRequiredMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "allauth.account.middleware.AccountMiddleware",
    "django_htmx.middleware.HtmxMiddleware",
    "koordui.web.idempotent_forms.idempotent_forms",
]
ROOT_URLCONF = "koordui.urls"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        # The templates are inside the package in a wheel, and beside it in a checkout.
        "DIRS": [PACKAGE_DIR / "templates", PACKAGE_DIR.parent / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
                "koordui.accounts.context_processors.navigation",
            ],
            "builtins": [
                "django.templatetags.static",
                "django.contrib.humanize.templatetags.humanize",
                "koordui.web.templatetags.common_tags",
                "koordui.changes.templatetags.change_tags",
            ],
        },
    }
]
CSRF_FAILURE_VIEW = "koordui.web.views.csrf_failure"
MESSAGE_TAGS = {20: "info", 25: "ok", 30: "warn", 40: "bad"}
TIME_ZONE = "UTC"
USE_I18N = False
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

STATIC_URL = f"{_prefix}/static/"
STATIC_ROOT = DATA_DIR / "static"
_plotly = find_spec("plotly")
assert _plotly and _plotly.origin
STATICFILES_DIRS = [("plotly", Path(_plotly.origin).parent / "package_data")]
STORAGES = {"staticfiles": {"BACKEND": "koordui.web.staticfiles.StaticStorage"}}

LOGGING = logs.configuration(
    env.choice("KOORDUI_LOG_FORMAT", "text", "json"),
    env.choice("KOORDUI_LOG_LEVEL", "WARNING", *logging.getLevelNamesMapping()),
)

# Database, cache and broker

_database = connections.database(env.text("DATABASE_URL"), DATA_DIR / "koordui.sqlite3")
DATABASES = {"default": _database | {"CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": True}}

_redis = connections.redis_settings(env.text("REDIS_URL", f"unix://{DATA_DIR / 'redis.sock'}"))
CACHES = {"default": {"BACKEND": "django.core.cache.backends.redis.RedisCache", **_redis.cache}}

CELERY_BROKER_URL = _redis.broker_url
CELERY_BROKER_USE_SSL = _redis.tls
CELERY_BROKER_CONNECTION_MAX_RETRIES = None
CELERY_BROKER_TRANSPORT_OPTIONS = {"max_retries": 0, **_redis.broker_options}
CELERY_TASK_IGNORE_RESULT = True
CELERY_TASK_DEFAULT_QUEUE = "compute"
CELERY_WORKER_ENABLE_REMOTE_CONTROL = False
CELERY_BEAT_SCHEDULER = "koordui.beat:Scheduler"
CELERY_TASK_ROUTES = {
    "koordui.changes.*": {"queue": "apply"},
    "koordui.notifications.*": {"queue": "control"},
    "quotas.enforcement.*": {"queue": "control"},
    "noderesources.tasks.mend_*": {"queue": "apply"},
    "noderesources.tasks.write_nodes": {"queue": "control"},
    "noderesources.tasks.sweep_node_writes": {"queue": "control"},
}
CELERY_BEAT_SCHEDULE = {
    # A tick of less than a second speeds these up in proportion.
    task: {"task": task, "schedule": max(seconds * min(TICK_SECONDS, 1), 1)}
    for task, seconds in [
        ("koordui.changes.tasks.sweep", 5),
        ("koordui.usage.tasks.sample", 20),
        ("koordui.notifications.tasks.sweep", 5),
        ("koordui.notifications.tasks.check_findings", 30),
        ("koordui.web.tasks.expire_responses", 30),
        ("quotas.tasks.recheck_starts", 120),
        ("quotas.tasks.expire_evictions", 120),
        ("quotas.enforcement.tasks.sweep", 2),
        ("noderesources.tasks.expire_metrics", 5),
        ("noderesources.tasks.mend_for_helm", 5),
        ("noderesources.tasks.sweep_node_writes", 2),
    ]
}

# Accounts

AUTHENTICATION_BACKENDS = ["allauth.account.auth_backends.AuthenticationBackend"]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator", "OPTIONS": {"min_length": 10}},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
LOGIN_URL = "account_login"
LOGIN_REDIRECT_URL = "home"
ACCOUNT_ADAPTER = "koordui.accounts.adapter.AccountAdapter"
ACCOUNT_EMAIL_VERIFICATION = "none"
ACCOUNT_RATE_LIMITS = (
    False  # allauth would keep them in Redis. koordui.accounts.login_throttle counts in the database instead.
)
ACCOUNT_LOGOUT_REDIRECT_URL = LOGIN_URL

OIDC_ISSUER = env.web_address("KOORDUI_OIDC_ISSUER").rstrip("/")
OIDC_GROUPS_CLAIM = env.text("KOORDUI_OIDC_GROUPS_CLAIM", "groups")
OIDC_TOKEN_DAYS = max(env.number("KOORDUI_OIDC_TOKEN_DAYS", 7), 1)
SOCIALACCOUNT_ADAPTER = "koordui.accounts.oidc.ProviderAdapter"
if OIDC_ISSUER:
    _auth_method = env.choice("KOORDUI_OIDC_AUTH_METHOD", "client_secret_basic", "client_secret_post", "none")
    _provider = {
        # A subject is unique only within its issuer, so a new issuer means new users.
        "provider_id": OIDC_ISSUER,
        "name": env.text("KOORDUI_OIDC_LABEL", "Sign in with SSO"),
        "client_id": env.required("KOORDUI_OIDC_CLIENT_ID"),
        "secret": env.text("KOORDUI_OIDC_CLIENT_SECRET"),
        "settings": {
            "server_url": OIDC_ISSUER,
            "scope": sorted({"openid", *env.text("KOORDUI_OIDC_SCOPES", "profile,email").replace(",", " ").split()}),
            "oauth_pkce_enabled": True,
            "token_auth_method": _auth_method,
        },
    }
    SOCIALACCOUNT_PROVIDERS = {"openid_connect": {"APPS": [_provider]}}

# REST

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": [
        "koordui.accounts.authentication.BearerAuthentication",
        "rest_framework.authentication.SessionAuthentication",
    ],
    "DEFAULT_PERMISSION_CLASSES": ["koordui.accounts.authentication.MayUseMethod"],
    "DEFAULT_RENDERER_CLASSES": ["koordui.web.rest.JSONRenderer"],
    "DEFAULT_PARSER_CLASSES": ["koordui.web.rest.JSONParser", "koordui.web.rest.MergePatchParser"],
    "DEFAULT_PAGINATION_CLASS": "koordui.web.rest.Pagination",
    "DEFAULT_FILTER_BACKENDS": [
        "django_filters.rest_framework.DjangoFilterBackend",
        "rest_framework.filters.SearchFilter",
        "koordui.web.rest.StableOrdering",
    ],
    "DEFAULT_SCHEMA_CLASS": "koordui.web.schema.Schema",
    "EXCEPTION_HANDLER": "koordui.web.errors.problem_response",
    "DEFAULT_METADATA_CLASS": None,
    "URL_FORMAT_OVERRIDE": None,
}
SPECTACULAR_SETTINGS = {
    "TITLE": "koordui",
    "DESCRIPTION": "Elastic quotas and node resource policies of Kubernetes clusters that run Koordinator.",
    "VERSION": "1",
    "SERVERS": [{"url": _prefix or "/"}],
    "SERVE_PERMISSIONS": ["rest_framework.permissions.IsAuthenticated"],
    "SERVE_INCLUDE_SCHEMA": False,
    "SCHEMA_PATH_PREFIX": r"/api/v1(/clusters/\{cluster\}(?=/.))?",
    "SWAGGER_UI_SETTINGS": {"validatorUrl": None},
    "SWAGGER_UI_DIST": "SIDECAR",
    "SWAGGER_UI_FAVICON_HREF": "SIDECAR",
    "COMPONENT_SPLIT_REQUEST": True,
    "ENUM_NAME_OVERRIDES": {
        "ChangeState": "koordui.changes.models.Change.State",
        "ScheduleState": "koordui.changes.models.Schedule.State",
        "DestinationKind": "koordui.notifications.models.Kind",
        "NotificationEvent": "koordui.notifications.models.Event",
        "StepState": "koordui.changes.models.Step.State",
    },
}

"""Koordinator's quota arithmetic and rules. Pure: no Django, network or clock."""

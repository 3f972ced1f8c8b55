"""koord-manager's node arithmetic. Pure: no Django, network or clock."""

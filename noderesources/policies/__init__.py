"""Editing the three node policy documents in Koordinator's ConfigMap: the write handler, REST and pages."""

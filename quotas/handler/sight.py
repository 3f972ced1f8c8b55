from quotas.engine.tree import subtrees

__all__ = ["subtrees"]

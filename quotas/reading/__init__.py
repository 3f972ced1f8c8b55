"""What pages and REST reads share: the stored rows and the engine's answers, as one user may see them."""

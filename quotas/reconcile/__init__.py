"""The computation that keeps this app's rows equal to what the engine makes of the mirror."""

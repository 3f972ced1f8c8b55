"""What each node offers to pods, and the three Koordinator policies that decide it."""

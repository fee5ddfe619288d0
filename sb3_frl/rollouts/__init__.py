"""Playing episodes and turning them into policy gradients: the estimators and the two engines."""

"""A model's weights on a back end, and the ops of its layers."""

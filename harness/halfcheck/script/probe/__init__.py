"""Runs inside a user's script: tapes its forward passes, and follows its gradients into each optimizer step."""

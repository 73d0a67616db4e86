"""What ci/nightly and ci/gpu-check share: a plan of tasks, a scheduler, and a summary that is kept up to date."""

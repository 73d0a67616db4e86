"""The kinds of tensor that make up a weight's training state, under the names that findings use."""

MASTER = "master"
MOMENTS = ("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
STEP_COUNT = "step count"

"""The judge: a function of scenario, declared policy, trace and reference. It knows no framework."""

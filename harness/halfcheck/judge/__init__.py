"""The judge: a function of scenario, declared policy and trace. It knows no framework."""

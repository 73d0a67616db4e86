"""The tape records the operators of a forward pass, so that it can be replayed in fp32."""

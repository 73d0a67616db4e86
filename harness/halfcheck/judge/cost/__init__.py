"""What a script's rounding costs: how far it puts the gradient from that of fp32, and which places are to blame.

The gradient check excuses whatever rounding a script asks for. Here the reference is the same script wholly in fp32.
"""

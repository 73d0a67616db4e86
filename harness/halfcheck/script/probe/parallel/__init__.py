"""Follows a forward pass across ranks, as model parallelism needs it.

Every exchange goes on the tape as plain messages: an all-reduce is a send to each rank, a receive from each, and a sum.
A receive's backward pass sends the gradient back. So autograd gives each collective its true adjoint, and the backward
pass that the script or its framework wrote for it is not trusted.

`collectives.py` reads the arguments of torch's collectives, and `taping.py` puts them on the tape as the operators of
`messages.py`. `log.py` keeps what all passes since the last step have taped, and `joint_tape.py` makes one tape of it.
`stages.py` finds where a pipeline has cut that tape. `graph.py` sums it up for the supervisor, which matches the ranks'
messages, and `replays.py` then replays it in step with the other ranks. `dtensors.py` reads declared layouts.
"""

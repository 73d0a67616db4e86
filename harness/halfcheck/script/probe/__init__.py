"""The probe runs inside each process of a user's script, and follows every gradient from forward pass to update.

It measures and reports; the judge, in another process, decides. The script is not changed and names no model or
optimizer to the probe, which learns everything by wrapping torch.

Terms
-----
weight   A parameter of the model. A multiplier on a loss is always called a *factor*, or a *loss weight*.
master   A tensor that an optimizer updates. In plain PyTorch it is the weight itself. It can also be an fp32 copy of
         a half weight, a flat buffer of many weights, or one rank's part. `shards.py` maps masters to weights.
tape     A list of the operators of a forward pass, which can be run again in fp32: a *replay*. On a tape, a `Value`
         stands for one tensor.
history  What has happened to one master's `.grad`. It starts when that is cleared, or with the first backward pass
         after a step, and the next step uses it.
window   The histories of all of one optimizer's masters, joined when it steps.
engine   A wrapper, such as DeepSpeed's, that keeps gradients out of `.grad`, and unscales and clips them itself.

One training step, file by file
-------------------------------
    import torch                                          # 1
    optimizer = AdamW(model.parameters())                 # 2
    for x, y in two_micro_batches:
        loss = criterion(model(x), y) / 2                 # 3
        scaler.scale(loss).backward()                     # 4
    scaler.unscale_(optimizer)                            # 5
    clip_grad_norm_(model.parameters(), 1.0)              # 5
    scaler.step(optimizer)                                # 6, 7
    scaler.update()
    optimizer.zero_grad()                                 # 5, seen at the next backward pass

1. Start. `boot/sitecustomize.py` waits for the import of torch, and calls `patches.py`. That has `assembly.py` create
   the probe's objects, and wraps torch's functions with `patcher.py`. When the script imports a known framework,
   `frameworks.py` loads a plug-in for it. The plug-in reports through `watch.py`, for instance how the framework
   promises to weigh each micro-batch (`promises.py`).

2. An optimizer is created. `optimizers.py` registers it, and starts the recorder.

3. The forward pass. `recorder.py` writes each operator that depends on a weight onto the tape, with a copy of the
   weights that it read. `constants.py` keeps the large frozen tensors, `provenance.py` notes who multiplied or
   detached what, and `custom_gradients.py` adds custom autograd functions and gradient hooks.

4. The backward pass. `backward.py` wraps it. First `pass_taping.py` takes the operators behind this loss from the
   recorder, which gives a `TapedPass` (`passes.py`). `losses.py` finds the factors on the loss, such as the loss
   scale, and `usage.py` notes which weights it reaches. Then the real backward pass runs, and `gradients.py` adds the
   pass to the history of each of those weights, with a copy of `.grad`. After two micro-batches, a history holds two
   passes, and its copy is their scaled sum.

5. Changes to `.grad`. `gradients.py` compares `.grad` with its last copy around each backward pass, `autograd.grad`,
   unscaling (`scaler_patches.py`, `scalers.py`), clipping (`clipping.py`) and step. So it sees what those calls did,
   and also clearing and edits by hand, however the script spelled them.

6. The optimizer step. `stepping.py` opens an `OptimizerStep` (`step.py`) at the outermost call that belongs to it.
   Two gradients matter here. `window.py` gives the sum of the passes, unscaled but *not* clipped or edited, which
   will be compared with the replay. `updates.py` takes the gradient that the optimizer really receives, and compares
   the update with the same update in fp32. `snapshot.py` copies the masters for that.

7. The report. `step_record.py` turns the step into plain data, with the weights named by `names.py`, and `link.py`
   sends that to the judge. The script waits while the judge has `replays.py` run the tapes again in fp32, which gives
   the true gradient. The judge then ends the script or lets it go on, perhaps with an order to force a growth of the
   loss scale or to inject an overflow (`overflow.py`) in the next step.

Behind an engine there are no histories and no part 5. Every pass since its last step counts, and the only gradient
that can be seen is the one that the optimizer receives. That one is already clipped, so the judge clips the replay's
at the engine's limit before it compares the two.

Throughout, `callers.py` finds the line of the script to which a message should point, `distributed.py` gives the rank,
and `setup_patches.py` notes what belongs to no one step, such as the use of DDP or of `torch.compile`.
"""

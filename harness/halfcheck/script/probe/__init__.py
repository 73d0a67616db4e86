"""The probe runs inside each process of a user's script, and follows every gradient from forward pass to update.

It measures and reports; the judge, in another process, decides. The script is not changed and names no model or
optimizer to the probe, which learns everything by wrapping torch. Here is one training step, file by file:

    import torch                              # 1
    optimizer = AdamW(model.parameters())     # 2
    loss = criterion(model(x), y)             # 3
    scaler.scale(loss).backward()             # 4
    scaler.unscale_(optimizer)                # 5
    clip_grad_norm_(model.parameters(), 1.0)  # 5
    scaler.step(optimizer)                    # 6, 7

1. Start. `boot/sitecustomize.py` waits for the import of torch, and calls `patches.py`. That has `assembly.py` create
   the probe's objects, and wraps torch's functions with `patcher.py`. When the script imports a known framework,
   `frameworks.py` loads a plug-in for it. The plug-in reports through `watch.py`, for instance how the framework
   promises to weigh each micro-batch (`promises.py`).

2. An optimizer is created. `optimizers.py` registers it, and starts the recorder.

3. The forward pass. `recorder.py` writes each operator that depends on a weight onto a tape, with a copy of the
   weights that it read. `constants.py` keeps the large frozen tensors, `provenance.py` notes who multiplied or
   detached what, and `custom_gradients.py` adds custom autograd functions and gradient hooks.

4. The backward pass. `backward.py` wraps it. First `pass_taping.py` takes the operators behind this loss from the
   recorder, which gives a `TapedPass` (`passes.py`). `losses.py` finds the factors on the loss, such as the loss
   scale, and `usage.py` notes which weights it reaches. Then the real backward pass runs, and `gradients.py` adds the
   pass to the history of each of those weights, with a copy of `.grad`.

5. Between the backward pass and the step. At each call that the probe wraps, `gradients.py` compares `.grad` with its
   last copy. So it sees unscaling (`scaler_patches.py`, `scalers.py`) and clipping (`clipping.py`), but also clearing
   and edits by hand, however the script spelled them.

6. The optimizer step. `stepping.py` opens an `OptimizerStep` (`step.py`) at the outermost call that belongs to it.
   `window.py` gathers from the histories which passes count in this step and what gradient they gave. `snapshot.py`
   copies the weights, and `updates.py` compares the optimizer's update with the same update in fp32.

7. The report. `step_record.py` turns the step into plain data, with the weights named by `names.py`, and `link.py`
   sends that to the judge. The script waits while the judge has `replays.py` run the tapes again in fp32, which gives
   the true gradient. The judge then ends the script or lets it go on, perhaps with an order to force a growth of the
   loss scale or to inject an overflow (`overflow.py`) in the next step.

An *engine*, such as DeepSpeed's, keeps gradients out of `.grad`. For an optimizer behind one there is no history and no
part 5: every pass since its last step counts, and the gradient is read as the engine hands it to the optimizer.

A *weight* is a parameter of the model. What an optimizer updates may be something else: an fp32 *master* copy, a flat
buffer of many weights, or one rank's part. `shards.py` maps those tensors to weights. Throughout, `callers.py` finds
the line of the script to which a message should point, `distributed.py` gives the rank, and `setup_patches.py` notes
what belongs to no one step, such as the use of DDP or of `torch.compile`.
"""

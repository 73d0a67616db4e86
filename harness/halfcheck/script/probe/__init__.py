"""The probe runs inside each process of a user's script, and follows every gradient from forward pass to update.

It measures and reports; the judge, in another process, decides. The script is not changed and names no model or
optimizer to the probe, which learns everything by wrapping torch.

Terms
-----
weight   A parameter of the model. A *working weight* is the copy of it that the forward pass reads, often in half.
master   A tensor that an optimizer updates. In plain PyTorch it is the weight itself. It can also be an fp32 copy of
         a half weight, a flat buffer of many weights, or one rank's part. `shards.py` maps masters to weights.
tape     A list of the operators of a forward pass, which can be run again in fp32: a *replay*. On a tape, a `Value`
         stands for one tensor.
sketch   A short vector that stands for a large gradient, and keeps its norm and its direction.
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

3. The forward pass. `recorder.py` writes each operator that depends on a weight onto the tape. `leaves.py` keeps the
   weights that it read (`contents.py`, `gathered.py`), and `constants.py` the large frozen tensors.
   `provenance_writer.py` notes in `provenance.py` who multiplied or detached what, and `dataflow.py` knows where the
   tensors that are not on the tape came from. `custom_gradients.py` adds custom autograd functions, and `hooks.py`
   gradient hooks.

4. The backward pass. `backward.py` wraps it. First `pass_taping.py` takes the operators behind this loss from the
   recorder, which gives a `TapedPass` (`passes.py`). `terms.py` and `losses.py` measure the weight of each term of
   the loss, and `usage.py` notes which weights it reaches. Then the real backward pass runs, and `gradients.py` adds
   the pass to the history (`history.py`) of each of those weights, and puts a sketch of `.grad` (`sketches.py`) into
   `after_last_pass`. After two micro-batches, a history holds two passes, and that sketch is of their scaled sum.

5. Changes to `.grad`. A history has a second sketch, `last_seen`, which follows every change. `gradients.py` compares
   `.grad` with it around each backward pass, `autograd.grad`, unscaling (`scaler_patches.py`, `scalers.py`), clipping
   (`clipping.py`) and step. So it sees what those calls did, such as the number that the scaler divided by, and also
   clearing and edits by hand, however the script spelled them.

6. The optimizer step. `stepping.py` opens an `OptimizerStep` (`step.py`) at the outermost call that belongs to it.
   Two gradients matter here. `window.py` gives `after_last_pass` over the scaler's divisor: the sum of the passes,
   unscaled but *not* clipped or edited, which will be compared with the replay. (A fused optimizer unscales inside its
   kernel, so for one of those `step.py` divides.) `updates.py` takes the gradient that the optimizer really receives,
   and compares a sample of the update (`samples.py`) with the same update in fp32. `snapshot.py` notes what changed.

7. The report. `step_record.py` and `loop_record.py` turn the step into plain data (`names.py`), and `link.py`
   sends that to the judge. The script waits while the judge has `replays.py` run the tapes again in fp32, which gives
   the true gradient. A replay keeps the script's own factors on the loss, such as the `/ 2`, and takes out the loss
   scale and any factor that a framework added. In their place the judge gives each pass a *loss weight*: here 1, and
   under a framework that promises the mean of two micro-batches, 0.5. The judge then ends the script or lets it go
   on. It may *provoke* the next step: force the loss scale to grow, or inject an overflow (`overflow.py`).

Behind an engine there are no histories and no part 5. Every pass since its last step counts, and the only gradient
that can be seen is the one that the optimizer receives. That one is already clipped, so the judge clips the replay's
at the engine's limit before it compares the two.

Throughout, `callers.py` finds the line of the script to which a message should point, `distributed.py` gives the rank,
and `setup_patches.py` notes what belongs to no one step, such as the use of DDP or of `torch.compile`.

The other files
---------------
Whether the loss scale changes anything:  `carried.py` and `inner_scale.py` for a loss, `hook_trials.py` for a hook,
                                          `function_trials.py` for a custom function, `repetition.py` for all the rest.
Kernels, compiled code and optimizers:    `backward_trials.py`, `compiled.py` with `eager_twin.py`, `update_trials.py`
                                          and `orthogonal_updates.py`. `gradient_trace.py` finds where a gradient goes
                                          wrong.
A model that ranks share:                 the folder `parallel/`.
An optimizer's state:                     `state_digests.py` between the ranks, and `resume_trials.py` across a resume.
Loops of other shapes:                    `hand_updates.py`, `hand_masters.py`, `stalling.py` and `unwatched.py`.
Measurements for a warning or a remark:   `causal_targets.py`, `data_digests.py`, `evaluation_mode.py`,
                                          `recomputation.py` and `schedules.py`.
The fingerprint, and its options:         `summaries.py`, `inputs.py`, `shaking.py`, `seeding.py` and `no_dropout.py`.
What rounding costs:                      `rounding_watch.py` with `sites.py`, `lineages.py` and `averages.py` takes
                                          notes. `placed_replays.py` with `lineage_tape.py` and `true_fp32.py` replays
                                          them. `forced_autocast.py` serves `--as`.
What cannot be judged:                    `doubts.py`, and `recurrent_layers.py`, which has to pick another kernel.
Keeping earlier checkpoints safe:         `boot/halfcheck_guard.py`.
"""

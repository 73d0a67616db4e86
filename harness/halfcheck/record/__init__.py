"""The step record holds the facts about one optimizer step that the judge decides on.

Each rank has one `StepRecord` for each step, whichever command ran it. The suite reads it from a strategy's states
(`suite/reading`), and the probe fills it in from inside a script (`script/probe`). A record holds numbers and
names, and no sentences. A part that a command cannot observe is None, and checks that need it go under "Not judged".
"""

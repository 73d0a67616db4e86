"""Makes a strategy of a user's DeepSpeed config file. Only the module `strategy` imports DeepSpeed.

The file is read (`reading`), normalized (`cleaning`), checked (`limits`) and interpreted (`settings`). Each scenario is
then fitted to those settings (`fitting`), and gets a config of its own (`filling`), whose differences `changes` lists.
"""

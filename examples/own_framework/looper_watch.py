"""Tells `halfcheck run` what looper promises. Its entry point is `looper = "looper_watch:Looper"`."""

from halfcheck import Framework, Promise


class Looper(Framework):
    plumbing = ("looper",)  # a factor that this module puts on a loss is held against the promise

    def attach(self, watch, module):
        def fit(original, loss_of, optimizer, batches, accumulation):
            watch.saw("looper", "Looper")
            with watch.promising(Promise(by="Looper", weight=1 / accumulation)):
                return original(loss_of, optimizer, batches, accumulation)

        watch.wrap(module, "fit", fit)

"""Importing this has Triton run its kernels in its interpreter, and fills two gaps in that."""

import os

os.environ["TRITON_INTERPRET"] = "1"

import numpy
import triton.language
from triton.language.extra import libdevice
from triton.runtime import interpreter

as_in_interpreter = interpreter._implicit_cvt


def as_on_a_gpu(argument):
    if not isinstance(argument, float):
        return as_in_interpreter(argument)
    fp32 = triton.language.float32
    return triton.language.tensor(interpreter.TensorHandle(numpy.float32([argument]), fp32), fp32)


# The interpreter has no libdevice, and hands a kernel its float arguments as Python's numbers.
libdevice.rsqrt = lambda x: triton.language.rsqrt(x)
interpreter._implicit_cvt = as_on_a_gpu

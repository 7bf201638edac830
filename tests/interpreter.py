"""Spares Triton's interpreter the bookkeeping that takes most of its time and changes no result."""

import dataclasses
import functools

from triton.language import core
from triton.runtime import interpreter


def _remember(kind, key, own):
    """Build each distinct object of a class once. `own` gives the fields that its copies do not share."""
    build, known = kind.__init__, {}

    def copy(self, *arguments):
        if (fields := known.get(name := key(*arguments))) is None:
            build(self, *arguments)
            known[name] = dict(vars(self))
        else:
            vars(self).update(fields, **own(*arguments))

    kind.__init__ = copy


def _remember_types():
    """Every operation describes its result's type and shape afresh."""

    def block(element, shape):
        return element.name, *(getattr(size, "value", size) for size in shape)

    _remember(core.block_type, block, lambda element, shape: {"element_ty": element})

    def value(handle, type):
        return {"handle": handle, "type": type, "dtype": type.scalar}

    _remember(core.tensor, lambda handle, type: type.name, value)
    numpy_type, known = interpreter._get_np_dtype, {}

    def numpy_type_once(type):
        if type.name not in known:
            known[type.name] = numpy_type(type)
        return known[type.name]

    interpreter._get_np_dtype = numpy_type_once


def speed_up():
    _remember_types()
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        """Triton does this at every call of a device function, though it holds until the launch ends."""
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    @functools.wraps(launch)
    def launch_afresh(*arguments, **keywords):
        try:
            return launch(*arguments, **keywords)
        finally:
            patched.clear()

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
    # Outside debug mode, it works out whether each integer operation overflows and then drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

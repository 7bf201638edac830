"""Spares Triton's interpreter the bookkeeping that takes most of its time and changes no result."""

import dataclasses
import functools

from triton.runtime import interpreter


def speed_up():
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

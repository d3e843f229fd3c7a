"""Spares Triton's interpreter two kinds of work that change no result, and take most of its time."""

import dataclasses


def trim(interpreter):
    # It works out whether each sum overflows, and outside debug mode throws the answer away.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It rebinds the whole language at each call of a device function. Once for each module of a launch is enough.
    rebind, launch, modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def rebind_once(function):
        if function.__module__ in modules:
            return None
        modules.add(function.__module__)
        return rebind(function)

    def launch_afresh(*args, **kwargs):
        modules.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = rebind_once, launch_afresh

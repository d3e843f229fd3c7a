"""Runs a catalogue script in a process of its own, since what Unsloth does to transformers cannot be undone."""

import importlib
import multiprocessing
import os
import runpy
import traceback
from concurrent.futures import ProcessPoolExecutor

import rope_patch

SESSION = "tests.integrations.unsloth.session"


def run(script, folder, *, plugin, fresh):
    """The traceback, or None. Unless `fresh`, the process is forked from one that has imported Unsloth already."""
    context = multiprocessing.get_context("spawn" if fresh else "forkserver")
    if not fresh:
        context.set_forkserver_preload([SESSION])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_run_here, str(script), folder, plugin).result()


def _run_here(script, folder, plugin):
    if plugin:
        rope_patch.apply(strict=True)
    importlib.import_module(SESSION)
    os.chdir(folder)
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception:
        return traceback.format_exc()
    return None

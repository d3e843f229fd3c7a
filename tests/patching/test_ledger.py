"""Undo takes out what is ours and nothing else."""

import contextlib
import functools
import inspect
import types

from hypothesis import given
from hypothesis import strategies as st

from rope_patch._patching import Ledger


def adding(letter):
    return lambda original: lambda: original() + letter


@given(st.permutations(range(4)))
def test_wrappers_on_one_function_can_be_undone_in_any_order(order):
    def unpatched():
        return ""

    owner, ledgers, left = types.SimpleNamespace(f=unpatched), [Ledger() for _ in order], "0123"
    for index, ledger in enumerate(ledgers):
        ledger.wrap(owner, "f", adding(str(index)))
    for index in order:
        assert owner.f() == left and not ledgers[index].displaced()
        ledgers[index].undo()
        left = left.replace(str(index), "")
    assert owner.f is unpatched


def test_a_wrapper_laid_over_ours_stays_and_no_longer_reaches_us():
    owner, ledger = types.SimpleNamespace(f=lambda: "unpatched"), Ledger()
    ledger.wrap(owner, "f", adding(" ours"))
    theirs = owner.f = functools.wraps(owner.f)(adding(" theirs")(owner.f))
    assert not ledger.displaced()
    ledger.undo()
    assert owner.f is theirs and owner.f() == "unpatched theirs"


def test_inherited_and_static_methods_come_back_as_they_were():
    class Base:
        @staticmethod
        def f():
            return "base"

    class Child(Base):
        pass

    ledger = Ledger()
    ledger.wrap(Child, "f", adding("!"))
    assert (Child().f(), Base.f()) == ("base!", "base")
    ledger.undo()
    assert "f" not in vars(Child)


def test_contexts_around_one_method_share_a_frame_and_are_undone_one_by_one():
    class Owner:
        def method(self):
            return sum(frame.function == "wrapper" and "ledger" in frame.filename for frame in inspect.stack(0))

    entered, ledgers = [], [Ledger() for _ in range(3)]
    for index, ledger in enumerate(ledgers):
        ledger.around(Owner, "method", lambda *_, index=index: contextlib.nullcontext(entered.append(index)))
    assert Owner().method() == 1 and entered == [2, 1, 0]
    ledgers[1].undo()
    assert Owner().method() == 1 and entered[3:] == [2, 0]
    ledgers[2].undo()
    assert Owner().method() == 1 and entered[5:] == [0]
    ledgers[0].undo()
    assert Owner().method() == 0 and len(entered) == 6

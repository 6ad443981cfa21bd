import threading

import pytest

from tapwise_export.overlap import give_way, settle, started, together


def on_thread(function, *arguments):
    with started(function, *arguments) as result:
        return result()


def test_a_task_goes_on_while_another_waits_and_both_stay_on_the_callers_thread():
    freed, threads = threading.Event(), set()

    def waits():
        answer = on_thread(freed.wait, 30)
        threads.add(threading.current_thread())
        return answer

    def frees():
        threads.add(threading.current_thread())
        freed.set()
        return "freed"

    assert together(lambda: together(waits, lambda: 1), frees) == [[True, 1], "freed"]
    assert threads == {threading.current_thread()}


def test_a_failure_ends_the_other_tasks_and_nothing_of_them_runs_on():
    begun, freed, log = threading.Event(), threading.Event(), []

    def running():
        begun.set()
        freed.wait(30)
        log.append("ended")

    def waits():
        with started(running) as first, started(log.append, "queued") as second:
            try:
                first(), second()
                log.append("went on")
            finally:
                threading.Timer(0.2, freed.set).start()

    def fails():
        begun.wait(30)
        raise KeyError("the cause")

    with pytest.raises(KeyError, match="the cause"):
        together(waits, fails, lambda: log.append("begun late"))
    assert log == ["ended"]


def test_an_error_on_the_thread_is_raised_where_its_result_is_asked_for():
    with pytest.raises(ZeroDivisionError):
        together(lambda: on_thread(divmod, 1, 0))


def test_an_earlier_task_goes_on_where_a_later_one_gives_way():
    freed, log = threading.Event(), []

    def earlier():
        on_thread(freed.wait, 30)
        log.append("earlier")

    def later():
        give_way()
        log.append("later, while the thread is busy")
        freed.set()
        settle()
        give_way()
        log.append("later")

    together(earlier, lambda: together(later))
    assert log == ["later, while the thread is busy", "earlier", "later"]

from tests.engine.tools import run_python
from tests.systems import needs_fork


@needs_fork
def test_a_forked_worker_gives_the_librarys_advice(tiny_files):
    source = """
        import os, sys
        import llamavision as lv
        from llamavision.server import create_app
        from tests.server.running import COUNT, HELLO, about, in_thread, picture, refusal

        app = create_app(lv.load(sys.argv[1], threads=1))
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        with in_thread(app) as server:
            for response in [
                server.http.get("/health"),
                server.ask(),
                server.ask(about(picture(0)), stream=True),
                server.http.post(COUNT, json={"messages": HELLO}),
            ]:
                print(refusal(response, 503).message)
    """
    result = run_python(source, tiny_files().model)
    messages = result.stdout.splitlines()
    assert (result.returncode, len(messages), len(set(messages))) == (0, 4, 1), result.stderr
    assert "loaded before a fork" in messages[0]
    assert "Load the model in the child" in messages[0]
    assert "stopping" not in messages[0]


@needs_fork
def test_a_forked_worker_loads_its_own_copy_of_a_model_that_the_app_loads(tiny_files):
    source = """
        import os, signal, sys
        from llamavision.server import create_app
        from tests.server.running import in_thread

        app = create_app({name: {"source": sys.argv[1], "threads": 1} for name in "ab"})
        with in_thread(app) as server:
            print(server.ask(model="a").status_code, flush=True)
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        signal.alarm(30)
        with in_thread(app) as server:
            print(*(server.ask(model=name).status_code for name in "ab"))
    """
    result = run_python(source, tiny_files().model)
    assert (result.returncode, result.stdout.split()) == (0, ["200"] * 3), result.stderr

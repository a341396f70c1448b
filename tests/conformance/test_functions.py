def test_a_cell_calls_a_function_of_the_host(make_box):
    def mirror(data: bytes, times: int = 1) -> dict:
        return {"mirrored": data[::-1] * times}

    box = make_box(functions=[mirror])
    run = box.run_code("print(mirror(b'ab', times=2), len(mirror(bytes(2_000_000))['mirrored']))\nmirror('text')")
    assert run.stdout == "{'mirrored': b'baba'} 2000000\n"
    assert run.error.name == "TypeError"

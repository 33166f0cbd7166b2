import inspect

from gradmend._usercode import is_user_file, user_line


def test_a_line_that_autograph_has_rewritten_is_named_as_it_was_written():
    import tensorflow as tf

    seen, hidden = [], tf.autograph.experimental.do_not_convert(user_line)

    @tf.function
    def step(x):
        for _ in tf.range(2):
            seen.append(hidden())
        return x

    step(tf.ones(1))
    assert seen == [f"{__file__}:{inspect.getsourcelines(step.python_function)[1] + 3}"]


def test_a_library_installed_into_a_plain_folder_is_not_the_user_s(tmp_path, monkeypatch):
    (tmp_path / "shelf-1.0.dist-info").mkdir()
    (tmp_path / "shelf-1.0.dist-info" / "RECORD").write_text("shelf/train.py,sha256=0,1\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert not is_user_file(str(tmp_path / "shelf" / "train.py"))
    assert is_user_file(str(tmp_path / "train.py"))

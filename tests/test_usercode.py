import inspect

from gradmend._usercode import user_line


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

import tensorflow as tf

query = tf.Variable(tf.random.normal((4,), seed=0))
scale = tf.Variable(1.0)
for length in [1, 1, *range(2, 14)]:
    tokens = tf.random.normal((32, length, 4))
    with tf.GradientTape() as tape:
        weights = tf.nn.softmax(tf.linalg.matvec(tokens, query))
        loss = tf.reduce_mean(tf.square(scale * tf.reduce_sum(weights * tokens[..., 0], axis=1) - 1.0))
    for variable, gradient in zip([query, scale], tape.gradient(loss, [query, scale])):
        variable.assign_sub(0.01 * gradient)

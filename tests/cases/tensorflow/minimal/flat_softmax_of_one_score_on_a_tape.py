import tensorflow as tf

scorer = tf.Variable(tf.random.normal((5, 1), seed=0))
scale = tf.Variable(1.0)
optimizer = tf.keras.optimizers.Adam()
for step in range(12):
    rows = tf.random.normal((32, 5))
    with tf.GradientTape() as tape:
        weights = tf.nn.softmax(rows @ scorer)  # <- flat-region
        loss = tf.reduce_mean(tf.square(scale * tf.reduce_sum(weights * rows, axis=0) - 3.0))
    optimizer.apply_gradients(zip(tape.gradient(loss, [scorer, scale]), [scorer, scale]))

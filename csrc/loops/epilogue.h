// The last step of a product: alpha, beta and the bias in float32, then one rounding to the output's type.

// `sums` are up to kChunk results of row m from column n, in a Buffer or with as much room. They are overwritten.
inline void finish(const Product& p, Index m, Index n, Index count, float* sums) {
    if (p.alpha != 1) {
        for (Index i = 0; i < count; i += kLanes) store(sums + i, load<Floats>(sums + i) * p.alpha);
    }
    if (p.bias.data) {
        Buffer<float> bias;
        load_floats(p.bias.type, p.bias.data + m * p.bias.stride[0] + n * p.bias.stride[1], p.bias.stride[1], count,
                    bias);
        for (Index i = 0; i < count; i += kLanes)
            store(sums + i, load<Floats>(sums + i) + load<Floats>(bias + i) * p.beta);
    }
    store_floats(p.out.type, p.out.data + m * p.out.stride[0] + n * p.out.stride[1], p.out.stride[1], count, sums);
}

BT_INLINE void load_activations(const Product& p, Index m, Index k, Index count, float* out) {
    load_floats(p.x.type, p.x.data + m * p.x.stride[0] + k * p.x.stride[1], p.x.stride[1], count, out);
}

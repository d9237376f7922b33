"""The techniques that a plan can name."""

TECHNIQUES = {
    "resident": "the training images live on the device, as uint8",
    "keep_memory": "the C allocator keeps freed memory instead of faulting it in again every step",
    "cudnn_autotune": "cuDNN times its algorithms and picks the fastest",
    "fused_optimizer": "one kernel updates all parameters",
    "channels_last": "activations and weights are laid out with the channels innermost",
    "reshape_views": "x.view(...) runs as x.reshape(...), which channels-last needs",
    "pool_first": "max pooling runs before a ReLU that precedes it, so the ReLU sees fewer values",
    "fourier_conv": "wide convolutions on small images run as products of spectra, with less arithmetic",
    "pad_channels": "narrow convolutions are padded with zeros to the vector width",
    "bf16": "autocast to bfloat16",
    "fp16": "autocast to float16, with loss scaling",
    "compile": "torch.compile",
    "cuda_graph": "the whole step is captured once and replayed",
}

//! The tiled portable kernels, on the double, under AMD's compiler and on this machine's GPU.

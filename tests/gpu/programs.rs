//! The programs that the stand-ins are given.

use stream_executor::DType::{self, Bf16, C64, C128, F16, F32, F64, I32, I64, U8};
use stream_executor::{Program, ProgramBuilder, Value};
use stream_executor_examples::bert::Bert;
use stream_executor_examples::resnet::ResNet;

pub const FLOATS: [DType; 4] = [F16, Bf16, F32, F64];

/// Builds a program from values whose names do not matter.
pub struct Sketch(pub ProgramBuilder, std::cell::Cell<usize>);

impl Sketch {
    pub fn program(write: impl FnOnce(&Self)) -> Program {
        let sketch = Self(ProgramBuilder::new(), 0.into());
        write(&sketch);
        sketch.0.build().unwrap()
    }

    pub fn constant(&self, dtype: DType, shape: &[usize]) -> Value<'_> {
        self.0.constant(&format!("x{}", self.1.replace(self.1.get() + 1)), dtype, shape)
    }

    pub fn input(&self, dtype: DType, shape: &[usize]) -> Value<'_> {
        self.0.input(&format!("x{}", self.1.replace(self.1.get() + 1)), dtype, shape)
    }
}

/// A thunk of each kind, with the output `y`.
pub fn every_kind() -> Program {
    Sketch::program(|s| {
        let features =
            s.input(F32, &[2, 16, 2]).conv(s.0.constant("w", F32, [4, 3, 2])).pad(1).emit();
        s.0.output(
            "y",
            features.transpose().rfft(1).irfft(1, 16).matmul(s.input(F32, &[16, 3])).emit(),
        );
    })
}

/// Every type with each way that a matrix can lie, in batches and alone.
pub fn products() -> Program {
    Sketch::program(|s| {
        for dtype in FLOATS.into_iter().chain([C64, C128]) {
            let matrices = |rows, columns| {
                [
                    s.input(dtype, &[3, rows, columns]),
                    s.input(dtype, &[3, columns, rows + 3]).slice(2, 1..rows + 1).transpose(),
                ]
            };
            for (a, b) in
                matrices(40, 24).into_iter().flat_map(|a| matrices(24, 56).map(|b| (a, b)))
            {
                let c = a.matmul(b).alpha(0.5).emit();
                a.at(0, 0).matmul(b.at(0, 1)).emit_into(s.0.temp(dtype, [56, 40]).transpose());
                a.matmul(b).plus(c).beta(2.0).emit_into(c);
                _ = a.matmul(b.at(0, 0)).widen().emit();
            }
        }
        _ = s
            .input(F32, &[70_000, 2, 3])
            .matmul(s.input(F32, &[70_000, 3, 2]))
            .bias(s.input(F32, &[2]))
            .emit();
    })
}

/// All three passes in one, two and three dimensions, with groups, dilation and uneven padding.
pub fn convolutions(dtype: DType) -> Program {
    Sketch::program(|s| {
        for (x, w, groups, padding) in [
            (&[2, 19, 3][..], &[8, 3, 3][..], 1, [1, 1]),
            (&[2, 12, 10, 8], &[6, 3, 2, 4], 2, [0, 3]),
            (&[1, 6, 6, 6, 2], &[4, 2, 2, 2, 2], 1, [0, 0]),
        ] {
            let rank = x.len() - 2;
            let (stride, dilation, padding) =
                (vec![2; rank], vec![groups; rank], vec![padding; rank]);
            let (image, filters) = (s.input(dtype, x), s.input(dtype, w));
            let y = image
                .conv(filters)
                .stride(&stride)
                .dilation(&dilation)
                .padding(&padding)
                .groups(groups)
                .emit();
            for gradient in [y.conv_grad_input(filters, x), y.conv_grad_filter(image, w)] {
                _ = gradient
                    .stride(&stride)
                    .dilation(&dilation)
                    .padding(&padding)
                    .groups(groups)
                    .emit();
            }
        }
    })
}

/// Every mode in both precisions, in one to three dimensions, and with a large prime length.
pub fn transforms() -> Program {
    Sketch::program(|s| {
        for (dtype, shape, rank) in
            [(F32, &[3, 1009][..], 1), (F64, &[2, 12, 10], 2), (F32, &[4, 6, 9], 3)]
        {
            _ = s
                .input(dtype, shape)
                .rfft(rank)
                .fft(rank)
                .ifft(rank)
                .irfft(rank, shape[shape.len() - 1]);
        }
    })
}

/// Every portable kernel, every branch of their sources, and every type and function among them.
pub fn portable_kernels() -> Program {
    Sketch::program(|s| {
        let all = "select(a > b, pow(abs(a), b), min(-a, max(b, index(0)))) + sqrt(rsqrt(exp(log(sin(cos(tanh(erf(floor(a)))))))))
                   + sigmoid(relu(gelu(gelu_tanh(silu(b)))))";
        for (a, b, out) in [(F16, Bf16, I32), (F64, I64, Bf16), (F32, U8, F16)] {
            _ =
                s.0.map(all, &[("a", s.input(a, &[5, 16])), ("b", s.input(b, &[16]))])
                    .dtype(out)
                    .emit();
        }
        _ = s.input(I32, &[7]).map("abs(x * -3)");

        let (rows, row) = (s.input(F16, &[9, 768]), s.input(F16, &[768]));
        _ = rows
            .layer_norm()
            .residual(rows)
            .sum_into(s.0.temp(F16, [9, 768]))
            .scale(row)
            .bias(row)
            .emit();
        _ = (
            s.input(F64, &[2, 50_257]).log_softmax(),
            s.input(F32, &[300_000]).argmax(0),
            rows.mean([0]),
        );
        _ = s.input(Bf16, &[1, 9, 9, 8]).avg_pool([3, 3]).pad(1).emit();

        let (table, indices) = (s.0.state("table", F32, [20, 8]), s.input(I64, &[4]));
        table.scatter(indices, table.gather(indices));
        let keys = s.input(F32, &[2, 40, 2, 16]);
        _ = s
            .input(F32, &[2, 9, 4, 16])
            .attention(keys, keys)
            .lengths(s.input(I32, &[2]))
            .causal()
            .emit();

        _ = s.input(F16, &[1, 9, 9, 8]).conv(s.input(F16, &[8, 3, 3, 1])).groups(8).emit();
        let (x, w) = (s.input(F64, &[1, 8, 2]), s.input(F64, &[4, 3, 2]));
        let y = x.conv(w).emit();
        _ = (y.conv_grad_input(w, x.shape()).emit(), y.conv_grad_filter(x, w.shape()).emit());
        _ = s.input(C64, &[3, 0]).matmul(s.input(C64, &[0, 2])).emit();
        // One point needs no plan from the library, whose compiler is slow.
        _ = s.input(C64, &[2, 1]).irfft(1, 1);
    })
}

pub fn resnet50(dtype: DType) -> Program {
    Sketch::program(|s| {
        s.0.output("y", ResNet::resnet50().logits(s.input(dtype, &[1, 224, 224, 3])))
    })
}

pub fn minilm(dtype: DType) -> Program {
    Sketch::program(|s| {
        s.0.output("y", Bert::MINI_LM.embed(s.input(I32, &[2, 32]), s.input(I32, &[2]), dtype))
    })
}

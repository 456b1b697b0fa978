//! Expressions at each element: `map`, and the operators and copies that are short for one.

use stream_executor_sdk::ops::Map;

use super::{Call, ProgramBuilder, Value, op};
use crate::DType;

impl ProgramBuilder {
    /// An expression over named inputs, which broadcast together. The result has the type that all
    /// inputs share, or else that of the arithmetic.
    #[track_caller]
    pub fn map<'p>(&'p self, expr: &str, inputs: &[(&str, Value<'_>)]) -> Call<'p, op::Map> {
        let shapes: Vec<_> = inputs.iter().map(|(_, value)| value.shape()).collect();
        let shape = Map::shape(shapes.iter().map(Vec::as_slice)).or(shapes.first().cloned());
        let types: Vec<_> = inputs.iter().map(|(_, value)| value.dtype()).collect();
        let dtype = match types.first() {
            Some(&first) if types.iter().all(|&dtype| dtype == first) => first,
            Some(_) => Map::arithmetic(types),
            None => DType::F32,
        };
        let mut call =
            Call::new(self, "map", dtype, |_| shape.unwrap_or_default()).attribute("expr", expr);
        for &(name, value) in inputs {
            call = call.operand(&format!("{}{name}", Map::INPUT_PREFIX), value);
        }
        call
    }

    /// A new value from an expression of positions, such as `index(0) + 1`.
    #[track_caller]
    pub fn fill(&self, dtype: DType, shape: impl Into<Vec<usize>>, expr: &str) -> Value<'_> {
        let out = self.temp(dtype, shape);
        self.map(expr, &[]).emit_into(out);
        out
    }
}

impl Call<'_, op::Map> {
    /// Sets the type of the result.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.dtype = dtype;
        self
    }
}

impl Value<'_> {
    /// An expression of this value, which is called `x` there.
    #[track_caller]
    #[must_use]
    pub fn map(self, expr: &str) -> Self {
        self.builder.map(expr, &[("x", self)]).emit()
    }

    /// A dense copy in another type.
    #[track_caller]
    #[must_use]
    pub fn cast(self, dtype: DType) -> Self {
        let out = self.builder.temp(dtype, self.shape());
        out.assign(self);
        out
    }

    /// A dense copy.
    #[track_caller]
    #[must_use]
    pub fn copy(self) -> Self {
        self.cast(self.dtype())
    }

    /// Writes `value`, broadcast and converted, into this view.
    #[track_caller]
    pub fn assign(self, value: Value<'_>) {
        if self.dtype().is_complex() && value.dtype().is_complex() {
            self.as_real().assign(value.as_real());
        } else {
            self.builder.map("x", &[("x", value)]).emit_into(self);
        }
    }
}

/// The text of a number in an expression, which can spell an infinity or a NaN only as a division.
pub(super) fn literal(number: f64) -> String {
    if number.is_finite() {
        format!("({number:?})")
    } else if number.is_nan() {
        "(0 / 0)".to_owned()
    } else {
        format!("({} / 0)", number.signum())
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $symbol:literal),*) => {$(
        impl<'p> std::ops::$trait for Value<'p> {
            type Output = Value<'p>;

            #[track_caller]
            fn $method(self, other: Self) -> Self {
                self.builder.map(concat!("a", $symbol, "b"), &[("a", self), ("b", other)]).emit()
            }
        }

        impl<'p> std::ops::$trait<f64> for Value<'p> {
            type Output = Value<'p>;

            #[track_caller]
            fn $method(self, number: f64) -> Self {
                self.map(&format!("x{}{}", $symbol, literal(number)))
            }
        }

        impl<'p> std::ops::$trait<Value<'p>> for f64 {
            type Output = Value<'p>;

            #[track_caller]
            fn $method(self, value: Value<'p>) -> Value<'p> {
                value.map(&format!("{}{}x", literal(self), $symbol))
            }
        }
    )*};
}

operators!(Add add " + ", Sub sub " - ", Mul mul " * ", Div div " / ");

impl std::ops::Neg for Value<'_> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        self.map("-x")
    }
}

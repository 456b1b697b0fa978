//! Reads the text of an expression into steps, by recursive descent.

use super::typed::needs_floats;
use super::{Binary, Expr, Scope, Step, Unary, is_word};
use crate::quoted;

pub(super) fn steps(text: &str, scope: Scope<'_>) -> Parsed<Vec<Step>> {
    let mut parser = Parser { text, rest: text.trim_start(), scope, steps: Vec::new(), level: 0 };
    parser.comparison()?;
    if !parser.rest.is_empty() {
        return Err(parser.expected("an operator or the end"));
    }
    Ok(parser.steps)
}

struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
    scope: Scope<'a>,
    steps: Vec<Step>,
    level: usize,
}

type Parsed<T = ()> = Result<T, String>;

impl<'a> Parser<'a> {
    fn take(&mut self, bytes: usize) -> &'a str {
        let (token, rest) = self.rest.split_at(bytes);
        self.rest = rest.trim_start();
        token
    }

    fn eat(&mut self, token: &str) -> bool {
        let found = self.rest.starts_with(token);
        if found {
            self.take(token.len());
        }
        found
    }

    fn expect(&mut self, token: &str) -> Parsed {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    fn expected(&self, what: &str) -> String {
        let column = self.text[..self.text.len() - self.rest.len()].chars().count() + 1;
        let found = if self.rest.is_empty() { "the end".to_owned() } else { quoted(self.rest) };
        format!("needs {what} at column {column}, not {found}")
    }

    fn operator(&mut self, choices: &[Binary]) -> Option<Binary> {
        choices.iter().copied().find(|choice| self.eat(choice.name()))
    }

    fn push(&mut self, step: Step) -> Parsed {
        if let Step::Unary(function) = step
            && self.scope.integer
            && needs_floats(function)
        {
            let name = function.name();
            return Err(format!("uses `{name}` on integers; make `out` or an input a float"));
        }
        self.steps.push(step);
        Ok(())
    }

    fn comparison(&mut self) -> Parsed {
        use Binary::*;
        const COMPARISONS: &[Binary] = &[LessEqual, Less, GreaterEqual, Greater, Equal, NotEqual];
        self.sum()?;
        if let Some(operator) = self.operator(COMPARISONS) {
            self.sum()?;
            self.push(Step::Binary(operator))?;
            if self.operator(COMPARISONS).is_some() {
                return Err("chains comparisons; write `(a < b) * (b < c)`".to_owned());
            }
        }
        Ok(())
    }

    fn sum(&mut self) -> Parsed {
        self.chain(&[Binary::Add, Binary::Subtract], Self::product)
    }

    fn product(&mut self) -> Parsed {
        self.chain(&[Binary::Multiply, Binary::Divide], Self::value)
    }

    fn chain(&mut self, operators: &[Binary], operand: fn(&mut Self) -> Parsed) -> Parsed {
        operand(self)?;
        while let Some(operator) = self.operator(operators) {
            operand(self)?;
            self.push(Step::Binary(operator))?;
        }
        Ok(())
    }

    fn nested(&mut self, parse: fn(&mut Self) -> Parsed) -> Parsed {
        if self.level == Expr::MAX_LEVELS {
            return Err(format!("nests deeper than the limit of {} levels", Expr::MAX_LEVELS));
        }
        self.level += 1;
        parse(self)?;
        self.level -= 1;
        Ok(())
    }

    fn value(&mut self) -> Parsed {
        if self.eat("-") {
            self.nested(Self::value)?;
            return self.push(Step::Unary(Unary::Negate));
        }
        if self.eat("(") {
            self.nested(Self::comparison)?;
            return self.expect(")");
        }
        if self.rest.starts_with(|c: char| c.is_ascii_digit() || c == '.') {
            return self.number();
        }
        let name = self.take(self.rest.find(|c| !is_word(c)).unwrap_or(self.rest.len()));
        if name.is_empty() {
            return Err(self.expected("a value"));
        }
        if self.eat("(") {
            return self.call(name);
        }
        let input = self.scope.inputs.iter().position(|&input| input == name);
        self.push(Step::Input(input.ok_or_else(|| {
            format!("names {}, which is not one of the thunk's `inputs`", quoted(name))
        })?))
    }

    fn number_text(&mut self) -> &'a str {
        let mut previous = ' ';
        let end = self.rest.find(|c: char| {
            let in_exponent = matches!(std::mem::replace(&mut previous, c), 'e' | 'E');
            !(is_word(c) || c == '.' || (in_exponent && matches!(c, '+' | '-')))
        });
        self.take(end.unwrap_or(self.rest.len()))
    }

    fn number(&mut self) -> Parsed {
        let text = self.number_text();
        let real: f64 = text.parse().map_err(|_| format!("has {}, no number", quoted(text)))?;
        if !self.scope.integer {
            let inexact =
                text.parse::<i64>().ok().filter(|&exact| i128::from(exact) != real as i128);
            return self.push(inexact.map_or(Step::Real(real), Step::Integer));
        }
        let whole = (real.fract() == 0.0 && real < 2f64.powi(63)).then_some(real as i64);
        self.push(Step::Integer(text.parse().ok().or(whole).ok_or_else(|| {
            format!("has {}, but integer arithmetic needs whole `i64` numbers", quoted(text))
        })?))
    }

    fn call(&mut self, name: &str) -> Parsed {
        if name == "index" {
            let text = self.number_text();
            let rank = self.scope.rank;
            let axis = (0..rank).find(|&axis| text.parse() == Ok(axis as f64));
            self.push(Step::Index(axis.ok_or_else(|| {
                format!("asks for `index` along {}, but `out` has {rank} axes", quoted(text))
            })?))?;
            return self.expect(")");
        }
        let (step, wanted) = if let Some(&unary) = Unary::ALL.iter().find(|f| f.name() == name) {
            (Step::Unary(unary), 1)
        } else if let Some(&binary) = Binary::ALL.iter().find(|f| f.name() == name) {
            (Step::Binary(binary), 2)
        } else if name == "select" {
            (Step::Select, 3)
        } else {
            return Err(format!("calls {}, which is no known function", quoted(name)));
        };
        let mut given = 0;
        while given == 0 || self.eat(",") {
            self.nested(Self::comparison)?;
            given += 1;
        }
        self.expect(")")?;
        if given != wanted {
            return Err(format!("gives `{name}` {given} arguments; it takes {wanted}"));
        }
        self.push(step)
    }
}

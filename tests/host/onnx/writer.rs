//! Writes the messages of `onnx.proto`, whether they make sense or not.

pub const FLOAT: i64 = 1;
pub const INT32: i64 = 6;
pub const INT64: i64 = 7;
pub const STRING: i64 = 8;
pub const BOOL: i64 = 9;
pub const FLOAT16: i64 = 10;
pub const INT4: i64 = 22;

#[derive(Clone, Default)]
pub struct Message(pub Vec<u8>);

impl Message {
    fn varint(mut self, mut number: u64) -> Self {
        while number > 127 {
            self.0.push(number as u8 | 128);
            number >>= 7;
        }
        self.0.push(number as u8);
        self
    }

    pub fn int(self, tag: u64, number: i64) -> Self {
        self.varint(tag << 3).varint(number as u64)
    }

    pub fn bytes(self, tag: u64, bytes: impl AsRef<[u8]>) -> Self {
        let mut message = self.varint(tag << 3 | 2).varint(bytes.as_ref().len() as u64);
        message.0.extend(bytes.as_ref());
        message
    }

    fn each<T: AsRef<[u8]>>(self, tag: u64, items: impl IntoIterator<Item = T>) -> Self {
        items.into_iter().fold(self, |message, item| message.bytes(tag, item))
    }

    /// Adds an integer attribute to a node.
    pub fn with_int(self, name: &str, value: i64) -> Self {
        self.bytes(5, Self::default().bytes(1, name).int(3, value).int(20, 2))
    }

    /// Adds a text attribute to a node.
    pub fn with_text(self, name: &str, value: &str) -> Self {
        self.bytes(5, Self::default().bytes(1, name).bytes(4, value).int(20, 3))
    }

    /// Adds a subgraph to a node.
    pub fn with_graph(self, name: &str, graph: &Self) -> Self {
        self.bytes(5, Self::default().bytes(1, name).bytes(6, graph).int(20, 5))
    }

    /// Adds an initializer to a graph.
    pub fn holding(self, tensor: Self) -> Self {
        self.bytes(5, tensor)
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// A node from a line such as `y = Add x w`, in which `_` is an input that is left out.
pub fn node(line: &str) -> Message {
    let (outputs, call) = line.split_once(" = ").unwrap();
    let mut words = call.split(' ');
    let name = words.next().unwrap();
    let (domain, op) = name.rsplit_once('.').unwrap_or(("", name));
    let inputs = words.map(|word| if word == "_" { "" } else { word });
    Message::default().each(1, inputs).each(2, outputs.split(' ')).bytes(4, op).bytes(7, domain)
}

/// An input or an output. `shape` has numbers and names, with spaces between them.
pub fn port(name: &str, element: i64, shape: &str) -> Message {
    let dimensions = shape.split_whitespace().map(|axis| match axis.parse() {
        Ok(size) => Message::default().int(1, size),
        Err(_) => Message::default().bytes(2, axis),
    });
    let shape = Message::default().each(1, dimensions);
    let tensor = Message::default().int(1, element).bytes(2, shape);
    Message::default().bytes(1, name).bytes(2, Message::default().bytes(1, tensor))
}

/// A graph whose `outputs` have no declared type.
pub fn graph(
    inputs: impl IntoIterator<Item = Message>,
    nodes: impl IntoIterator<Item = Message>,
    outputs: &str,
) -> Message {
    let outputs = outputs.split_whitespace().map(|name| Message::default().bytes(1, name));
    Message::default().each(1, nodes).each(11, inputs).each(12, outputs)
}

/// A tensor that has no data yet.
pub fn tensor(name: &str, element: i64, shape: &[i64]) -> Message {
    let header = shape.iter().fold(Message::default(), |message, &size| message.int(1, size));
    header.int(2, element).bytes(8, name)
}

pub fn float_bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub fn floats(name: &str, shape: &[i64], values: &[f32]) -> Message {
    tensor(name, FLOAT, shape).bytes(9, float_bytes(values))
}

pub fn integers(name: &str, shape: &[i64], values: &[i64]) -> Message {
    values.iter().fold(tensor(name, INT64, shape), |message, &value| message.int(7, value))
}

pub fn opset(domain: &str, version: i64) -> Message {
    Message::default().bytes(1, domain).int(2, version)
}

/// A function of the domain `local`, from `x` to `y`.
pub fn function(name: &str, nodes: impl IntoIterator<Item = Message>) -> Message {
    let header = Message::default().bytes(1, name).bytes(10, "local").bytes(4, "x").bytes(5, "y");
    header.each(7, nodes).each(9, [opset("", 21), opset("local", 1)])
}

pub fn model(graph: Message) -> Message {
    let opsets = [opset("", 21), opset("com.microsoft", 1), opset("local", 1)];
    Message::default().int(1, 10).bytes(7, graph).each(8, opsets)
}

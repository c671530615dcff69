//! Tiny ONNX models.

use triton_provisioner::onnx::wire::Message;

#[derive(Clone, Default)]
pub struct Onnx {
    graph: Message,
    functions: Vec<Message>,
}

fn type_number(name: &str) -> i64 {
    let names = ["", "f32", "u8", "i8", "u16", "i16", "i32", "i64", "string", "bool", "f16", "f64"];
    names.iter().position(|known| *known == name).unwrap() as i64
}

/// `shape` is like `batch,3,?`, and empty for rank 0.
fn declare(name: &str, data_type: &str, shape: &str) -> Message {
    let dim = |axis: &str| match axis.parse() {
        Ok(size) => Message::default().integer(1, size),
        Err(_) if axis == "?" => Message::default(),
        Err(_) => Message::default().bytes(2, axis),
    };
    let shape = Message::default().each(1, shape.split(',').filter(|axis| !axis.is_empty()).map(dim));
    let tensor = Message::default().integer(1, type_number(data_type)).bytes(2, shape);
    Message::default().bytes(1, name).bytes(2, Message::default().bytes(1, tensor))
}

pub fn node(op: &str, inputs: &[&str], output: &str) -> Message {
    Message::default().each(1, inputs).bytes(2, output).bytes(4, op)
}

fn tensor(name: &str) -> Message {
    Message::default().integer(1, 1).integer(2, 1).bytes(8, name)
}

/// A float whose four bytes are in another file.
pub fn external_tensor(name: &str, file: &str) -> Message {
    let entries = [("location", file), ("length", "4")]
        .map(|(key, value)| Message::default().bytes(1, key).bytes(2, value));
    tensor(name).each(13, entries).integer(14, 1)
}

impl Onnx {
    /// `y = x + w`, where both have this shape.
    pub fn adding(shape: &str, weight: f32) -> Self {
        let weight = tensor("w").bytes(9, weight.to_le_bytes());
        Self::default().input("x", "f32", shape).output("y", "f32", shape).initializer(weight).node(node(
            "Add",
            &["x", "w"],
            "y",
        ))
    }

    /// The model that most tests use.
    pub fn simple() -> Self {
        Self::adding("batch,3", 1.0)
    }

    fn with(mut self, field: u32, message: Message) -> Self {
        self.graph = self.graph.bytes(field, message);
        self
    }

    pub fn input(self, name: &str, data_type: &str, shape: &str) -> Self {
        self.with(11, declare(name, data_type, shape))
    }

    pub fn output(self, name: &str, data_type: &str, shape: &str) -> Self {
        self.with(12, declare(name, data_type, shape))
    }

    pub fn node(self, node: Message) -> Self {
        self.with(1, node)
    }

    pub fn initializer(self, tensor: Message) -> Self {
        self.with(5, tensor)
    }

    pub fn function(mut self, node: Message) -> Self {
        self.functions.push(Message::default().bytes(1, "f").bytes(7, node));
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let opset = Message::default().integer(2, 17);
        Message::default()
            .integer(1, 8)
            .bytes(7, self.graph.clone().bytes(2, "g"))
            .bytes(8, opset)
            .each(25, &self.functions)
            .0
    }
}

//! The turns of a chat, as the text that a model was trained to continue.

use anyhow::{Context, Result};
use minijinja::{Environment, Error, ErrorKind, context};
use serde::{Deserialize, Serialize};

/// What a model's `tokenizer_config.json` says of chats.
#[derive(Deserialize)]
pub struct ChatFormat {
    /// A Jinja template.
    #[serde(default)]
    chat_template: String,
    bos_token: Option<SpecialToken>,
    eos_token: SpecialToken,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum SpecialToken {
    Text(String),
    Detailed { content: String },
}

impl SpecialToken {
    fn text(&self) -> &str {
        let (Self::Text(content) | Self::Detailed { content }) = self;
        content
    }
}

/// One turn.
#[derive(Clone, Serialize)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: &'static str,
    pub content: String,
}

impl ChatFormat {
    /// Reads a `tokenizer_config.json`. Newer models keep their template in a file of its own.
    pub fn new(json: &str, template_file: impl FnOnce() -> Result<String>) -> Result<Self> {
        let mut format: Self =
            serde_json::from_str(json).context("cannot read tokenizer_config.json")?;
        if format.chat_template.is_empty() {
            format.chat_template = template_file()
                .context("the model has no chat template; choose an instruction-tuned one")?;
        }
        Ok(format)
    }

    /// The token that ends a turn.
    pub fn end_of_turn(&self) -> &str {
        self.eos_token.text()
    }

    /// The turns so far, and the start of the assistant's next.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        // Templates are written for these settings, Python's methods and this function.
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        let refuse = |reason: String| Err::<(), _>(Error::new(ErrorKind::InvalidOperation, reason));
        jinja.add_function("raise_exception", refuse);
        let variables = context! {
            messages,
            add_generation_prompt => true,
            bos_token => self.bos_token.as_ref().map_or("", SpecialToken::text),
            eos_token => self.end_of_turn(),
        };
        jinja.render_str(&self.chat_template, variables).context("the model's chat template failed")
    }
}

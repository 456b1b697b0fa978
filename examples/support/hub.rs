//! Finds a model's files on disk, or downloads them from the Hugging Face hub.

use std::env;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

/// The name of the file that holds a model's weights.
pub const WEIGHTS: &str = "model.safetensors";

/// The path of one file of `model`, which is a folder, a file of weights with the other files
/// beside it, or a name on the hub.
pub fn fetch(model: &str, file: &str) -> Result<PathBuf> {
    let local = Path::new(model);
    if local.exists() {
        let path = match (local.is_dir(), file) {
            (true, _) => local.join(file),
            (false, WEIGHTS) => local.to_owned(),
            (false, _) => local.with_file_name(file),
        };
        ensure!(path.exists(), "the model needs {}, which does not exist", path.display());
        return Ok(path);
    }
    ensure!(is_hub_name(model), "{model:?} is no file or folder, nor a hub name like owner/model");

    let path = cache()?.join(model).join(file);
    if !path.exists() {
        let endpoint = setting("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let url = format!("{}/{model}/resolve/main/{file}", endpoint.trim_end_matches('/'));
        download(&url, &path, format!("{model}/{file}"))
            .with_context(|| format!("cannot download {url} to {}", path.display()))?;
    }
    Ok(path)
}

fn is_hub_name(name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric())
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/').is_some_and(|(owner, model)| is_word(owner) && is_word(model))
        && !name.ends_with(".safetensors")
}

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn cache() -> Result<PathBuf> {
    let root = setting("XDG_CACHE_HOME").map(PathBuf::from);
    let root = root.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(root.context("there is no home folder; set XDG_CACHE_HOME")?.join("stream-executor/models"))
}

/// Makes `path` appear whole or not at all.
fn download(url: &str, path: &Path, label: String) -> Result<()> {
    let body = match client().get(url).call() {
        Ok(response) => response.into_body(),
        Err(ureq::Error::StatusCode(status @ (401 | 403 | 404))) => {
            bail!("the hub has no such public file (HTTP {status}); check the model's name")
        }
        Err(error) => bail!("{error}; check the network and HF_ENDPOINT, or use local files"),
    };

    // One name keeps interrupted downloads from piling up, and the lock keeps parallel ones apart.
    let partial = path.with_added_extension("partial");
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let mut file = File::options().append(true).create(true).open(&partial)?;
    file.lock()?;
    if path.exists() {
        return Ok(());
    }
    file.set_len(0)?;

    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")?;
    let bar = body.content_length().map_or_else(ProgressBar::no_length, ProgressBar::new);
    let bar = bar.with_style(style).with_message(label);
    if bar.is_hidden() {
        eprintln!("downloading {url}");
    }
    io::copy(&mut bar.wrap_read(body.into_reader()), &mut file)
        .context("the transfer broke off")?;
    bar.finish_and_clear();
    file.sync_all()?;
    Ok(fs::rename(partial, path)?)
}

fn client() -> Agent {
    #[allow(deprecated, reason = "its successor, AWS-LC, is a far larger C build")]
    let crypto = rustls::crypto::ring::default_provider();
    // The system's certificates, or those in SSL_CERT_FILE.
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(crypto));
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .timeout_resolve(Some(Duration::from_secs(15)))
        .timeout_connect(Some(Duration::from_secs(15)))
        .timeout_per_read(Some(Duration::from_secs(300)));
    config.build().into()
}

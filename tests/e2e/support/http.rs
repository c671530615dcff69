//! A stand-in web server on loopback, which serves a folder and can misbehave.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    Proper,
    IgnoresRanges,
    /// Drops the connection halfway through the first large answer.
    BreaksOffOnce,
    NeverAnswers,
}

pub struct Server {
    pub url: String,
    /// Each request's head, in lower case.
    pub requests: Arc<Mutex<Vec<String>>>,
}

pub fn serve(folder: PathBuf, manner: Manner) -> Server {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server =
        Server { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
    let (requests, manner) = (Arc::clone(&server.requests), Arc::new(Mutex::new(manner)));
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let (folder, requests, manner) = (folder.clone(), Arc::clone(&requests), Arc::clone(&manner));
            std::thread::spawn(move || answer(&stream, &folder, &requests, &manner));
        }
    });
    server
}

fn answer(
    mut stream: &TcpStream,
    folder: &Path,
    requests: &Mutex<Vec<String>>,
    manner: &Mutex<Manner>,
) -> std::io::Result<()> {
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head: Vec<String> = lines.by_ref().take_while(|line| !line.is_empty()).collect();
    requests.lock().unwrap().push(head.join("\n").to_lowercase());
    let now = *manner.lock().unwrap();
    if now == Manner::NeverAnswers {
        lines.for_each(drop);
        return Ok(());
    }
    let path = head[0].split([' ', '?']).nth(1).unwrap().trim_start_matches('/');
    let path = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
    let Ok(bytes) = std::fs::read(folder.join(&*path)) else {
        return stream.write_all(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
    };
    let range = head
        .iter()
        .find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'))
        .filter(|_| now != Manner::IgnoresRanges);
    let (status, mut body) = match range.map(|(first, last)| (first.parse().unwrap(), last.parse().unwrap()))
    {
        Some((first, last)) => (
            format!("206 Partial Content\r\nContent-Range: bytes {first}-{last}/{}", bytes.len()),
            &bytes[first..=last],
        ),
        None => ("200 OK".to_owned(), &bytes[..]),
    };
    let version = "ETag: \"1\"\r\nLast-Modified: Thu, 01 Jan 2026 00:00:00 GMT";
    write!(
        stream,
        "HTTP/1.1 {status}\r\n{version}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    )?;
    if head[0].starts_with("HEAD") {
        body = &[];
    } else if now == Manner::BreaksOffOnce && body.len() > 1 << 20 {
        *manner.lock().unwrap() = Manner::Proper;
        body = &body[..body.len() / 2];
    }
    stream.write_all(body)
}

//! A proxy for tests, which speaks SOCKS5 and HTTP's CONNECT. Whatever the host, it connects to loopback.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::mpsc::{Receiver, channel},
    thread,
};

const SOCKS5: u8 = 5;

pub struct MockProxy {
    pub address: String,
    /// The port of each connection that was asked for.
    pub ports: Receiver<u16>,
}

impl MockProxy {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let (sender, ports) = channel();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut first = [0];
                client.peek(&mut first).unwrap();
                let port = if first == [SOCKS5] { greet_socks(&client) } else { greet_connect(&client) };
                sender.send(port).unwrap();
                let server = TcpStream::connect(("127.0.0.1", port)).unwrap();
                relay(&client, &server);
                relay(&server, &client);
            }
        });
        Self { address, ports }
    }
}

fn greet_socks(mut client: &TcpStream) -> u16 {
    let mut input = client;
    let mut read = |count: u8| {
        let mut bytes = vec![0; count.into()];
        input.read_exact(&mut bytes).unwrap();
        bytes
    };
    let methods = read(2)[1];
    read(methods);
    client.write_all(&[SOCKS5, 0]).unwrap();
    let is_name = read(4)[3] == 3;
    let host_bytes = if is_name { read(1)[0] } else { 4 };
    read(host_bytes);
    let port = u16::from_be_bytes(read(2).try_into().unwrap());
    client.write_all(&[SOCKS5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
    port
}

fn greet_connect(mut client: &TcpStream) -> u16 {
    let head: Vec<_> =
        BufReader::new(client).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
    head[0].split([' ', ':']).nth(2).unwrap().parse().unwrap()
}

fn relay(from: &TcpStream, to: &TcpStream) {
    let [mut from, mut to] = [from, to].map(|stream| stream.try_clone().unwrap());
    thread::spawn(move || io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Write)));
}

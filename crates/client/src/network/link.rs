//! Commands out and replies in, over an open socket.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::StreamExt;
use futures_util::stream::{BoxStream, unfold};
use redis::{RedisResult, Value, parse_redis_value_async};
use tokio::io::{AsyncRead, AsyncWrite, BufReader, split};

/// Dropping it closes the socket.
pub struct Link {
    output: Pin<Box<dyn AsyncWrite + Send>>,
    replies: BoxStream<'static, RedisResult<Value>>,
}

impl Link {
    pub fn new(socket: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        let (input, output) = split(socket);
        // The parser would ask the system for about a hundred bytes at a time.
        let input = BufReader::new(input);
        let replies = unfold((Default::default(), input), |(mut decoder, mut input)| async {
            Some((parse_redis_value_async(&mut decoder, &mut input).await, (decoder, input)))
        });
        Self { output: Box::pin(output), replies: replies.boxed() }
    }

    /// Waits for the next reply, and meanwhile sends the packed commands in `unsent`. Cancelling it
    /// loses nothing.
    pub async fn exchange(&mut self, unsent: &mut Vec<u8>) -> RedisResult<Value> {
        loop {
            let reply = poll_fn(|context| match self.poll_send(context, unsent) {
                Poll::Ready(Err(error)) => Poll::Ready(Some(Err(error.into()))),
                _ => self.replies.poll_next_unpin(context),
            });
            match reply.await.expect("the replies never end")? {
                Value::Push { .. } => {}
                reply => return reply.extract_error(),
            }
        }
    }

    fn poll_send(&mut self, context: &mut Context, unsent: &mut Vec<u8>) -> Poll<io::Result<()>> {
        while !unsent.is_empty() {
            match ready!(self.output.as_mut().poll_write(context, unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent => unsent.drain(..sent),
            };
        }
        self.output.as_mut().poll_flush(context)
    }
}

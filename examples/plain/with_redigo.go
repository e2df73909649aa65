// A holder with redigo alone, which follows docs/guides/writing-a-client.md.
//
// Usage: with_redigo [STEPS]
// It uses REDIS_URL, or the Sentinels in SENTINELS, as HOST:PORT,HOST:PORT.
package main

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"os/signal"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/gomodule/redigo/redis"
)

const (
	name, service = "semaphore:reports", "semaphores"
	ttl, block    = 30 * time.Second, 2 * time.Second
	usableTTL     = ttl * 9 / 10
)

var (
	transient = regexp.MustCompile(`^(SEMGRACE|SEMFULL|READONLY|LOADING|MASTERDOWN|NOREPLICAS|BUSY|UNBLOCKED force unblock)`)
	// The read timeout outlasts a BLOCK.
	timeouts = []redis.DialOption{redis.DialConnectTimeout(time.Second), redis.DialReadTimeout(block + time.Second)}
	server   redis.Conn
)

func connect() (redis.Conn, error) {
	sentinels, url := os.Getenv("SENTINELS"), os.Getenv("REDIS_URL")
	if sentinels == "" {
		if url == "" {
			url = "redis://127.0.0.1:6379"
		}
		return redis.DialURL(url, timeouts...)
	}
	for _, address := range strings.Split(sentinels, ",") {
		if sentinel, err := redis.Dial("tcp", address, timeouts...); err == nil {
			primary, err := redis.Strings(sentinel.Do("SENTINEL", "GET-MASTER-ADDR-BY-NAME", service))
			sentinel.Close()
			if err == nil {
				return redis.Dial("tcp", net.JoinHostPort(primary[0], primary[1]), timeouts...)
			}
		}
	}
	return nil, errors.New("no Sentinel answers")
}

// call retries until the deadline. It also returns when the attempt that got the reply was sent.
func call(deadline time.Time, command string, arguments ...interface{}) (reply interface{}, sent time.Time, err error) {
	err = errors.New("the deadline has passed")
	for sent = time.Now(); sent.Before(deadline); sent = time.Now() {
		if server == nil {
			if server, err = connect(); err != nil {
				time.Sleep(200 * time.Millisecond)
				continue
			}
		}
		reply, err = server.Do(command, arguments...)
		if _, isReply := err.(redis.Error); err == nil || isReply && !transient.MatchString(err.Error()) {
			break
		}
		// Closing the connection cancels a wait, and the next one asks again who the primary is.
		server.Close()
		server = nil
		time.Sleep(200 * time.Millisecond)
	}
	return
}

// acquire returns the token, and a time before the server began to count the TTL.
func acquire(stop context.Context, owner string) (int64, time.Time, error) {
	began := time.Now()
	for stop.Err() == nil {
		reply, sent, err := call(began.Add(time.Minute), "SEM.ACQUIRE", name, "LIMIT", 2, "OWNER", owner,
			"TTL", ttl.Milliseconds(), "BLOCK", block.Milliseconds(), "SENIORITY", time.Since(began).Milliseconds())
		if err != nil {
			return 0, sent, fmt.Errorf("not acquired: %w", err)
		}
		// A grant is a flat list of fields and values, which begins with the owner and the token.
		if grant, isGrant := reply.([]interface{}); isGrant {
			return grant[3].(int64), sent, nil
		}
	}
	return 0, began, stop.Err()
}

func hold(stop context.Context, steps int) error {
	id := make([]byte, 16)
	if _, err := rand.Read(id); err != nil {
		return err
	}
	owner := hex.EncodeToString(id)
	defer func() { call(time.Now().Add(5*time.Second), "SEM.RELEASE", name, owner) }()

	token, since, err := acquire(stop, owner)
	if err != nil {
		return err
	}
	fmt.Println("acquired with token", token)
	for step := 1; step <= steps && stop.Err() == nil; step++ {
		time.Sleep(100 * time.Millisecond) // The work, in steps that are much shorter than the TTL.
		deadline := since.Add(usableTTL)
		expiry, sent, err := call(deadline, "SEM.REFRESH", name, owner, "TOKEN", token)
		if expiry == nil || err != nil || time.Now().After(deadline) {
			return errors.New("the lease is lost")
		}
		since = sent
		fmt.Println("refreshed after step", step)
	}
	return nil
}

func main() {
	steps, err := strconv.Atoi(append(os.Args, "3")[1])
	if err == nil {
		stop, _ := signal.NotifyContext(context.Background(), os.Interrupt)
		err = hold(stop, steps)
	}
	if err != nil {
		log.Fatal(err)
	}
}

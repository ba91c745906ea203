-- The shared state, in a dedicated schema. This script runs once, in one transaction.

CREATE TABLE store (
    -- Each agent stores this id, and rejects a database that is empty or has another id.
    id text PRIMARY KEY DEFAULT gen_random_uuid(),
    format integer NOT NULL,
    -- The agent that `rowcast state move local` transferred the state to. If set, this copy is stale.
    moved_to text
);

-- Index entries have a size limit, so the index has the first 1,000 bytes of `key`, and a digest if it is longer.
CREATE TABLE entries (
    listener text COLLATE "C" NOT NULL,
    head bytea NOT NULL,
    digest bytea NOT NULL,
    key bytea NOT NULL,
    value bytea NOT NULL,
    PRIMARY KEY (listener, head, digest)
) WITH (fillfactor = 70);

CREATE TABLE leases (
    listener text COLLATE "C" PRIMARY KEY,
    -- The second key of the listener's advisory locks.
    id integer GENERATED ALWAYS AS IDENTITY UNIQUE,
    -- Incremented whenever the lease is transferred.
    epoch bigint NOT NULL DEFAULT 0,
    -- The holder's session, or NULL after a clean release.
    holder bigint,
    -- The sequence number of the latest commit in this epoch.
    saves bigint NOT NULL DEFAULT 0,
    paused boolean NOT NULL DEFAULT false
) WITH (fillfactor = 50);

-- One row per session. A row is valid only while its server process holds the `member` lock.
CREATE UNLOGGED TABLE agents (
    backend integer PRIMARY KEY,
    session bigint NOT NULL,
    name text NOT NULL,
    pid bigint NOT NULL,
    version text NOT NULL,
    -- False for a command.
    running boolean NOT NULL,
    offers integer[] NOT NULL DEFAULT '{}',
    seen timestamptz NOT NULL DEFAULT now()
);

-- The last reported status of each listener, for `rowcast status` on other hosts.
CREATE UNLOGGED TABLE reports (
    listener text COLLATE "C" PRIMARY KEY,
    epoch bigint NOT NULL,
    status text NOT NULL
);

-- The first key of each advisory lock is a table's OID, which avoids collisions with other applications. Every session
-- holds `member` in shared mode. The holder of `run` runs a listener, and releases it to the holder of `claim`.
CREATE VIEW locks AS
SELECT kinds.kind, pg_locks.objid::integer AS id, pg_locks.pid AS backend
FROM pg_locks
JOIN (VALUES ('member', 'store'::regclass), ('run', 'leases'::regclass), ('claim', 'agents'::regclass))
    AS kinds (kind, class) ON pg_locks.classid = kinds.class::oid
WHERE locktype = 'advisory' AND objsubid = 2 AND granted
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database());

-- Fails unless the lease is current and has no commit later than `number`, because a commit that timed out can still
-- arrive. The row stays locked, so a takeover is serialized before or after the transaction. Only a listener that was
-- never leased can be written without a lease.
CREATE FUNCTION fence(shelf text, by_holder bigint, in_epoch bigint, number bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE leases SET saves = number
    WHERE listener = shelf AND holder = by_holder AND epoch = in_epoch AND saves <= number;
    IF NOT FOUND AND (by_holder IS NOT NULL OR EXISTS (SELECT FROM leases WHERE listener = shelf)) THEN
        RAISE EXCEPTION 'the lease on % is not held', shelf USING ERRCODE = 'RC001';
    END IF;
    RETURN true;
END $$;

-- Applies a complete commit in one round trip. A put is a key and a value; a deletion is a range of keys.
CREATE FUNCTION save(
    shelf text, by_holder bigint, in_epoch bigint, number bigint, puts boolean[], firsts bytea[], seconds bytea[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    change record;
BEGIN
    PERFORM fence(shelf, by_holder, in_epoch, number);
    FOR change IN SELECT * FROM unnest(puts, firsts, seconds) AS changes (put, a, b) LOOP
        IF change.put THEN
            INSERT INTO entries VALUES (
                shelf, substr(change.a, 1, 1000), CASE WHEN length(change.a) > 1000 THEN sha256(change.a) ELSE '' END,
                change.a, change.b
            ) ON CONFLICT (listener, head, digest) DO UPDATE SET value = excluded.value;
        ELSE
            DELETE FROM entries
            WHERE listener = shelf AND head BETWEEN substr(change.a, 1, 1000) AND substr(change.b, 1, 1000)
                AND key >= change.a AND key < change.b;
        END IF;
    END LOOP;
END $$;

-- Format 1, as release 0.1.0 wrote it. Never edit this file.
CREATE TABLE deadpool_attempts (
	id INTEGER NOT NULL,
	job VARCHAR(150) NOT NULL,
	row_key VARCHAR(255) NOT NULL,
	attempt INTEGER NOT NULL,
	state VARCHAR(16) NOT NULL,
	reason VARCHAR(16),
	worker VARCHAR(100),
	started_at DATETIME,
	finished_at DATETIME NOT NULL,
	error TEXT,
	trace_id VARCHAR(32),
	expires_at DATETIME,
	PRIMARY KEY (id)
);
CREATE INDEX ix_deadpool_attempts_expiry ON deadpool_attempts (expires_at);
CREATE INDEX ix_deadpool_attempts_row ON deadpool_attempts (job, row_key);
CREATE TABLE deadpool_claims (
	job VARCHAR(150) NOT NULL,
	tenant VARCHAR(64) NOT NULL,
	bucket BIGINT NOT NULL,
	claimed INTEGER NOT NULL,
	claimed_at DATETIME NOT NULL,
	expires_at DATETIME NOT NULL,
	PRIMARY KEY (job, tenant, bucket)
);
CREATE TABLE deadpool_format (
	version INTEGER NOT NULL,
	PRIMARY KEY (version)
);
CREATE TABLE deadpool_jobs (
	name VARCHAR(150) NOT NULL,
	version BIGINT DEFAULT 0 NOT NULL,
	paused BOOLEAN DEFAULT 0 NOT NULL,
	resumed_at DATETIME,
	schedule TEXT,
	first_seen_at DATETIME,
	planned_to DATETIME,
	next_at DATETIME,
	backfilled_to DATETIME,
	limit_key VARCHAR(150),
	table_schema VARCHAR(128),
	table_name VARCHAR(128),
	batched BOOLEAN DEFAULT 0 NOT NULL,
	last_success_at DATETIME,
	PRIMARY KEY (name)
);
CREATE TABLE deadpool_limits (
	name VARCHAR(154) NOT NULL,
	PRIMARY KEY (name)
);
CREATE TABLE deadpool_occurrences (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	job VARCHAR(150) NOT NULL,
	origin VARCHAR(16) NOT NULL,
	reason VARCHAR(16),
	payload TEXT,
	checkpoint TEXT,
	missed BIGINT DEFAULT 0 NOT NULL,
	missed_until DATETIME,
	impatient BOOLEAN DEFAULT 0 NOT NULL,
	first_started_at DATETIME,
	started_at DATETIME,
	job_state VARCHAR(16) DEFAULT 'pending' NOT NULL,
	job_due_at DATETIME DEFAULT (strftime('%Y-%m-%d %H:%M:%f000', 'now')) NOT NULL,
	job_scheduled_for DATETIME,
	job_attempts INTEGER DEFAULT 0 NOT NULL,
	job_recoveries INTEGER DEFAULT 0 NOT NULL,
	job_version BIGINT DEFAULT 0 NOT NULL,
	job_worker VARCHAR(100),
	job_lease_until DATETIME,
	job_error TEXT,
	job_finished_at DATETIME
);
CREATE INDEX ix_deadpool_occurrences_due ON deadpool_occurrences (job_state, job, job_due_at) WHERE job_state = 'pending';
CREATE INDEX ix_deadpool_occurrences_ended ON deadpool_occurrences (job, job_state, job_finished_at);
CREATE INDEX ix_deadpool_occurrences_held ON deadpool_occurrences (job_state, job_finished_at);
CREATE INDEX ix_deadpool_occurrences_impatient ON deadpool_occurrences (impatient);
CREATE INDEX ix_deadpool_occurrences_instant ON deadpool_occurrences (job, job_scheduled_for);
CREATE INDEX ix_deadpool_occurrences_state ON deadpool_occurrences (job, job_state, id);
CREATE TABLE deadpool_workers (
	id VARCHAR(100) NOT NULL,
	jobs TEXT NOT NULL,
	problems TEXT NOT NULL,
	started_at DATETIME NOT NULL,
	expires_at DATETIME NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO deadpool_format (version) VALUES (1);
CREATE TABLE messages (
	id INTEGER NOT NULL,
	account INTEGER,
	note VARCHAR(100),
	job_state VARCHAR(16) DEFAULT 'pending' NOT NULL,
	job_due_at DATETIME DEFAULT (strftime('%Y-%m-%d %H:%M:%f000', 'now')) NOT NULL,
	job_scheduled_for DATETIME,
	job_attempts INTEGER DEFAULT 0 NOT NULL,
	job_recoveries INTEGER DEFAULT 0 NOT NULL,
	job_version BIGINT DEFAULT 0 NOT NULL,
	job_worker VARCHAR(100),
	job_lease_until DATETIME,
	job_error TEXT,
	job_finished_at DATETIME,
	PRIMARY KEY (id)
);
CREATE INDEX ix_messages_job_due ON messages (job_state, job_due_at) WHERE job_state = 'pending';
CREATE INDEX ix_messages_job_finished ON messages (job_state, job_finished_at);
CREATE INDEX ix_messages_job_tenant ON messages (job_state, account, job_due_at) WHERE job_state = 'pending';
INSERT INTO deadpool_attempts (id, job, row_key, attempt, state, reason, worker, started_at, finished_at, error, trace_id, expires_at) VALUES
(1, 'Hourly', '1', 1, 'failed', 'gave_up', 'host:5706:76f736ba', '2030-01-07 00:00:00.000000', '2030-01-07 00:00:00.000000', 'GiveUp: no', NULL, NULL),
(2, 'Hourly', '3', 1, 'done', NULL, 'host:5706:76f736ba', '2030-01-07 01:00:00.000000', '2030-01-07 01:00:00.000000', NULL, NULL, NULL),
(3, 'Send', '2', 1, 'failed', 'gave_up', 'host:5706:76f736ba', '2030-01-07 01:00:00.000000', '2030-01-07 01:00:00.000000', 'GiveUp: no', NULL, '2030-02-06 01:00:00.000000');
INSERT INTO deadpool_claims (job, tenant, bucket, claimed, claimed_at, expires_at) VALUES
('Send', '9e287f590d2dcbbf387bfb70928e621d', 52610500, 3, '2030-01-07 01:00:00.000000', '2030-01-07 02:00:00.000000');
INSERT INTO deadpool_jobs (name, version, paused, resumed_at, schedule, first_seen_at, planned_to, next_at, backfilled_to, limit_key, table_schema, table_name, batched, last_success_at) VALUES
('Hourly', 2, 0, NULL, 'every hour', '2030-01-07 00:00:00.000000', '2030-01-07 01:00:00.000000', '2030-01-07 02:00:00.000000', NULL, NULL, NULL, NULL, 0, NULL),
('Send', 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'messages', 0, '2030-01-07 01:00:00.000000');
INSERT INTO deadpool_limits (name) VALUES
('job:Send');
INSERT INTO deadpool_occurrences (id, job, origin, reason, payload, checkpoint, missed, missed_until, impatient, first_started_at, started_at, job_state, job_due_at, job_scheduled_for, job_attempts, job_recoveries, job_version, job_worker, job_lease_until, job_error, job_finished_at) VALUES
(1, 'Hourly', 'submit', 'gave_up', '"fail"', NULL, 0, NULL, 0, '2030-01-07 00:00:00.000000', '2030-01-07 00:00:00.000000', 'failed', '2030-01-07 00:00:00.000000', '2030-01-07 00:00:00.000000', 1, 0, 2, 'host:5706:76f736ba', NULL, 'GiveUp: no', '2030-01-07 00:00:00.000000'),
(2, 'Hourly', 'submit', NULL, NULL, NULL, 0, NULL, 0, NULL, NULL, 'pending', '2030-01-07 02:00:00.000000', '2030-01-07 02:00:00.000000', 0, 0, 0, NULL, NULL, NULL, NULL),
(3, 'Hourly', 'schedule', NULL, NULL, NULL, 0, NULL, 0, '2030-01-07 01:00:00.000000', '2030-01-07 01:00:00.000000', 'done', '2030-01-07 01:00:00.000000', '2030-01-07 01:00:00.000000', 1, 0, 2, 'host:5706:76f736ba', NULL, NULL, '2030-01-07 01:00:00.000000'),
(4, 'Hourly', 'submit', NULL, '{"export": "\u00e9"}', '{"page": 7}', 0, NULL, 0, '2030-01-07 01:00:00.000000', '2030-01-07 01:00:00.000000', 'running', '2030-01-07 01:00:00.000000', '2030-01-07 01:00:00.000000', 1, 0, 1, 'host:5706:76f736ba', '2030-01-07 01:01:00.000000', NULL, NULL);
INSERT INTO deadpool_workers (id, jobs, problems, started_at, expires_at) VALUES
('host:5706:76f736ba', '["Hourly", "Send"]', '[]', '2030-01-07 00:00:00.000000', '2030-01-07 01:01:01.000000');
INSERT INTO messages (id, account, note, job_state, job_due_at, job_scheduled_for, job_attempts, job_recoveries, job_version, job_worker, job_lease_until, job_error, job_finished_at) VALUES
(1, 7, NULL, 'done', '2030-01-07 01:00:00.000000', '2030-01-07 01:00:00.000000', 1, 0, 2, 'host:5706:76f736ba', NULL, NULL, '2030-01-07 01:00:00.000000'),
(2, 7, 'fail', 'failed', '2030-01-07 01:00:00.000000', '2030-01-07 01:00:00.000000', 1, 0, 2, 'host:5706:76f736ba', NULL, 'GiveUp: no', '2030-01-07 01:00:00.000000'),
(3, 7, 'slow', 'running', '2030-01-07 01:00:00.000000', '2030-01-07 01:00:00.000000', 1, 0, 1, 'host:5706:76f736ba', '2030-01-07 01:01:00.000000', NULL, NULL),
(4, 7, NULL, 'pending', '2030-01-07 01:00:00.000000', NULL, 0, 0, 0, NULL, NULL, NULL, NULL);

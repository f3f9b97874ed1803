-- Format 1, as release 0.1.0 wrote it. Never edit this file.
CREATE TABLE deadpool_attempts (
	id BIGSERIAL NOT NULL,
	job VARCHAR(150) NOT NULL,
	row_key VARCHAR(255) NOT NULL,
	attempt INTEGER NOT NULL,
	state VARCHAR(16) NOT NULL,
	reason VARCHAR(16),
	worker VARCHAR(100),
	started_at TIMESTAMP WITH TIME ZONE,
	finished_at TIMESTAMP WITH TIME ZONE NOT NULL,
	error TEXT,
	trace_id VARCHAR(32),
	expires_at TIMESTAMP WITH TIME ZONE,
	PRIMARY KEY (id)
);
CREATE INDEX ix_deadpool_attempts_expiry ON deadpool_attempts (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX ix_deadpool_attempts_row ON deadpool_attempts (job, row_key);
CREATE TABLE deadpool_claims (
	job VARCHAR(150) NOT NULL,
	tenant VARCHAR(64) NOT NULL,
	bucket BIGINT NOT NULL,
	claimed INTEGER NOT NULL,
	claimed_at TIMESTAMP WITH TIME ZONE NOT NULL,
	expires_at TIMESTAMP WITH TIME ZONE NOT NULL,
	PRIMARY KEY (job, tenant, bucket)
);
CREATE TABLE deadpool_format (
	version INTEGER NOT NULL,
	PRIMARY KEY (version)
);
CREATE TABLE deadpool_jobs (
	name VARCHAR(150) NOT NULL,
	version BIGINT DEFAULT 0 NOT NULL,
	paused BOOLEAN DEFAULT false NOT NULL,
	resumed_at TIMESTAMP WITH TIME ZONE,
	schedule TEXT,
	first_seen_at TIMESTAMP WITH TIME ZONE,
	planned_to TIMESTAMP WITH TIME ZONE,
	next_at TIMESTAMP WITH TIME ZONE,
	backfilled_to TIMESTAMP WITH TIME ZONE,
	limit_key VARCHAR(150),
	table_schema VARCHAR(128),
	table_name VARCHAR(128),
	batched BOOLEAN DEFAULT false NOT NULL,
	last_success_at TIMESTAMP WITH TIME ZONE,
	PRIMARY KEY (name)
);
CREATE TABLE deadpool_limits (
	name VARCHAR(154) NOT NULL,
	PRIMARY KEY (name)
);
CREATE TABLE deadpool_occurrences (
	id BIGSERIAL NOT NULL,
	job VARCHAR(150) NOT NULL,
	origin VARCHAR(16) NOT NULL,
	reason VARCHAR(16),
	payload TEXT,
	checkpoint TEXT,
	missed BIGINT DEFAULT 0 NOT NULL,
	missed_until TIMESTAMP WITH TIME ZONE,
	impatient BOOLEAN DEFAULT false NOT NULL,
	first_started_at TIMESTAMP WITH TIME ZONE,
	started_at TIMESTAMP WITH TIME ZONE,
	job_state VARCHAR(16) DEFAULT 'pending' NOT NULL,
	job_due_at TIMESTAMP WITH TIME ZONE DEFAULT statement_timestamp() NOT NULL,
	job_scheduled_for TIMESTAMP WITH TIME ZONE,
	job_attempts INTEGER DEFAULT 0 NOT NULL,
	job_recoveries INTEGER DEFAULT 0 NOT NULL,
	job_version BIGINT DEFAULT 0 NOT NULL,
	job_worker VARCHAR(100),
	job_lease_until TIMESTAMP WITH TIME ZONE,
	job_error TEXT,
	job_finished_at TIMESTAMP WITH TIME ZONE,
	PRIMARY KEY (id)
);
CREATE INDEX ix_deadpool_occurrences_due ON deadpool_occurrences (job_state, job, job_due_at) WHERE job_state = 'pending';
CREATE INDEX ix_deadpool_occurrences_ended ON deadpool_occurrences (job, job_state, job_finished_at) WHERE job_finished_at IS NOT NULL;
CREATE INDEX ix_deadpool_occurrences_held ON deadpool_occurrences (job_state, job_finished_at) WHERE job_state IN ('running', 'cancelled');
CREATE INDEX ix_deadpool_occurrences_impatient ON deadpool_occurrences (impatient) WHERE impatient;
CREATE INDEX ix_deadpool_occurrences_instant ON deadpool_occurrences (job, job_scheduled_for);
CREATE INDEX ix_deadpool_occurrences_state ON deadpool_occurrences (job, job_state, id);
CREATE TABLE deadpool_workers (
	id VARCHAR(100) NOT NULL,
	jobs TEXT NOT NULL,
	problems TEXT NOT NULL,
	started_at TIMESTAMP WITH TIME ZONE NOT NULL,
	expires_at TIMESTAMP WITH TIME ZONE NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO deadpool_format (version) VALUES (1);
CREATE TABLE messages (
	id SERIAL NOT NULL,
	account INTEGER,
	note VARCHAR(100),
	job_state VARCHAR(16) DEFAULT 'pending' NOT NULL,
	job_due_at TIMESTAMP WITH TIME ZONE DEFAULT statement_timestamp() NOT NULL,
	job_scheduled_for TIMESTAMP WITH TIME ZONE,
	job_attempts INTEGER DEFAULT 0 NOT NULL,
	job_recoveries INTEGER DEFAULT 0 NOT NULL,
	job_version BIGINT DEFAULT 0 NOT NULL,
	job_worker VARCHAR(100),
	job_lease_until TIMESTAMP WITH TIME ZONE,
	job_error TEXT,
	job_finished_at TIMESTAMP WITH TIME ZONE,
	PRIMARY KEY (id)
);
CREATE INDEX ix_messages_job_due ON messages (job_state, job_due_at) WHERE job_state = 'pending';
CREATE INDEX ix_messages_job_finished ON messages (job_state, job_finished_at) WHERE job_state <> 'pending';
CREATE INDEX ix_messages_job_tenant ON messages (job_state, account, job_due_at) WHERE job_state NOT IN ('running', 'done', 'failed', 'skipped', 'cancelled');
INSERT INTO deadpool_attempts (id, job, row_key, attempt, state, reason, worker, started_at, finished_at, error, trace_id, expires_at) VALUES
(1, 'Hourly', '1', 1, 'failed', 'gave_up', 'host:5706:663f1c22', '2030-01-07 00:00:00+00:00', '2030-01-07 00:00:00+00:00', 'GiveUp: no', NULL, NULL),
(2, 'Hourly', '3', 1, 'done', NULL, 'host:5706:663f1c22', '2030-01-07 01:00:00+00:00', '2030-01-07 01:00:00+00:00', NULL, NULL, NULL),
(3, 'Send', '2', 1, 'failed', 'gave_up', 'host:5706:663f1c22', '2030-01-07 01:00:00+00:00', '2030-01-07 01:00:00+00:00', 'GiveUp: no', NULL, '2030-02-06 01:00:00+00:00');
SELECT setval('deadpool_attempts_id_seq', 3);
INSERT INTO deadpool_claims (job, tenant, bucket, claimed, claimed_at, expires_at) VALUES
('Send', '9e287f590d2dcbbf387bfb70928e621d', 52610500, 3, '2030-01-07 01:00:00+00:00', '2030-01-07 02:00:00+00:00');
INSERT INTO deadpool_jobs (name, version, paused, resumed_at, schedule, first_seen_at, planned_to, next_at, backfilled_to, limit_key, table_schema, table_name, batched, last_success_at) VALUES
('Hourly', 2, FALSE, NULL, 'every hour', '2030-01-07 00:00:00+00:00', '2030-01-07 01:00:00+00:00', '2030-01-07 02:00:00+00:00', NULL, NULL, NULL, NULL, FALSE, NULL),
('Send', 0, FALSE, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'messages', FALSE, '2030-01-07 01:00:00+00:00');
INSERT INTO deadpool_limits (name) VALUES
('job:Send');
INSERT INTO deadpool_occurrences (id, job, origin, reason, payload, checkpoint, missed, missed_until, impatient, first_started_at, started_at, job_state, job_due_at, job_scheduled_for, job_attempts, job_recoveries, job_version, job_worker, job_lease_until, job_error, job_finished_at) VALUES
(1, 'Hourly', 'submit', 'gave_up', '"fail"', NULL, 0, NULL, FALSE, '2030-01-07 00:00:00+00:00', '2030-01-07 00:00:00+00:00', 'failed', '2030-01-07 00:00:00+00:00', '2030-01-07 00:00:00+00:00', 1, 0, 2, 'host:5706:663f1c22', NULL, 'GiveUp: no', '2030-01-07 00:00:00+00:00'),
(2, 'Hourly', 'submit', NULL, NULL, NULL, 0, NULL, FALSE, NULL, NULL, 'pending', '2030-01-07 02:00:00+00:00', '2030-01-07 02:00:00+00:00', 0, 0, 0, NULL, NULL, NULL, NULL),
(3, 'Hourly', 'schedule', NULL, NULL, NULL, 0, NULL, FALSE, '2030-01-07 01:00:00+00:00', '2030-01-07 01:00:00+00:00', 'done', '2030-01-07 01:00:00+00:00', '2030-01-07 01:00:00+00:00', 1, 0, 2, 'host:5706:663f1c22', NULL, NULL, '2030-01-07 01:00:00+00:00'),
(4, 'Hourly', 'submit', NULL, '{"export": "\u00e9"}', '{"page": 7}', 0, NULL, FALSE, '2030-01-07 01:00:00+00:00', '2030-01-07 01:00:00+00:00', 'running', '2030-01-07 01:00:00+00:00', '2030-01-07 01:00:00+00:00', 1, 0, 1, 'host:5706:663f1c22', '2030-01-07 01:01:00+00:00', NULL, NULL);
SELECT setval('deadpool_occurrences_id_seq', 4);
INSERT INTO deadpool_workers (id, jobs, problems, started_at, expires_at) VALUES
('host:5706:663f1c22', '["Hourly", "Send"]', '[]', '2030-01-07 00:00:00+00:00', '2030-01-07 01:01:01+00:00');
INSERT INTO messages (id, account, note, job_state, job_due_at, job_scheduled_for, job_attempts, job_recoveries, job_version, job_worker, job_lease_until, job_error, job_finished_at) VALUES
(1, 7, NULL, 'done', '2030-01-07 01:00:00+00:00', '2030-01-07 01:00:00+00:00', 1, 0, 2, 'host:5706:663f1c22', NULL, NULL, '2030-01-07 01:00:00+00:00'),
(2, 7, 'fail', 'failed', '2030-01-07 01:00:00+00:00', '2030-01-07 01:00:00+00:00', 1, 0, 2, 'host:5706:663f1c22', NULL, 'GiveUp: no', '2030-01-07 01:00:00+00:00'),
(3, 7, 'slow', 'running', '2030-01-07 01:00:00+00:00', '2030-01-07 01:00:00+00:00', 1, 0, 1, 'host:5706:663f1c22', '2030-01-07 01:01:00+00:00', NULL, NULL),
(4, 7, NULL, 'pending', '2030-01-07 01:00:00+00:00', NULL, 0, 0, 0, NULL, NULL, NULL, NULL);
SELECT setval('messages_id_seq', 4);

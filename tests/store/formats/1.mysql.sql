-- Format 1, as release 0.1.0 wrote it. Never edit this file.
CREATE TABLE deadpool_attempts (
	id BIGINT NOT NULL AUTO_INCREMENT,
	job VARCHAR(150) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin NOT NULL,
	row_key VARCHAR(255) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin NOT NULL,
	attempt INTEGER NOT NULL,
	state VARCHAR(16) NOT NULL,
	reason VARCHAR(16),
	worker VARCHAR(100),
	started_at DATETIME(6),
	finished_at DATETIME(6) NOT NULL,
	error MEDIUMTEXT CHARACTER SET utf8mb4 COLLATE utf8mb4_bin,
	trace_id VARCHAR(32),
	expires_at DATETIME(6),
	PRIMARY KEY (id)
)CHARSET=utf8mb4;
CREATE INDEX ix_deadpool_attempts_expiry ON deadpool_attempts (expires_at);
CREATE INDEX ix_deadpool_attempts_row ON deadpool_attempts (job, row_key);
CREATE TABLE deadpool_claims (
	job VARCHAR(150) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin NOT NULL,
	tenant VARCHAR(64) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin NOT NULL,
	bucket BIGINT NOT NULL,
	claimed INTEGER NOT NULL,
	claimed_at DATETIME(6) NOT NULL,
	expires_at DATETIME(6) NOT NULL,
	PRIMARY KEY (job, tenant, bucket)
)CHARSET=utf8mb4;
CREATE TABLE deadpool_format (
	version INTEGER NOT NULL,
	PRIMARY KEY (version)
)CHARSET=utf8mb4;
CREATE TABLE deadpool_jobs (
	name VARCHAR(150) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin NOT NULL,
	version BIGINT NOT NULL DEFAULT 0,
	paused BOOL NOT NULL DEFAULT false,
	resumed_at DATETIME(6),
	schedule MEDIUMTEXT CHARACTER SET utf8mb4 COLLATE utf8mb4_bin,
	first_seen_at DATETIME(6),
	planned_to DATETIME(6),
	next_at DATETIME(6),
	backfilled_to DATETIME(6),
	limit_key VARCHAR(150) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin,
	table_schema VARCHAR(128) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin,
	table_name VARCHAR(128) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin,
	batched BOOL NOT NULL DEFAULT false,
	last_success_at DATETIME(6),
	PRIMARY KEY (name)
)CHARSET=utf8mb4;
CREATE TABLE deadpool_limits (
	name VARCHAR(154) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin NOT NULL,
	PRIMARY KEY (name)
)CHARSET=utf8mb4;
CREATE TABLE deadpool_occurrences (
	id BIGINT NOT NULL AUTO_INCREMENT,
	job VARCHAR(150) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin NOT NULL,
	origin VARCHAR(16) NOT NULL,
	reason VARCHAR(16),
	payload MEDIUMTEXT CHARACTER SET utf8mb4 COLLATE utf8mb4_bin,
	checkpoint MEDIUMTEXT CHARACTER SET utf8mb4 COLLATE utf8mb4_bin,
	missed BIGINT NOT NULL DEFAULT 0,
	missed_until DATETIME(6),
	impatient BOOL NOT NULL DEFAULT false,
	first_started_at DATETIME(6),
	started_at DATETIME(6),
	job_state VARCHAR(16) NOT NULL DEFAULT 'pending',
	job_due_at DATETIME(6) NOT NULL DEFAULT (utc_timestamp(6)),
	job_scheduled_for DATETIME(6),
	job_attempts INTEGER NOT NULL DEFAULT 0,
	job_recoveries INTEGER NOT NULL DEFAULT 0,
	job_version BIGINT NOT NULL DEFAULT 0,
	job_worker VARCHAR(100),
	job_lease_until DATETIME(6),
	job_error MEDIUMTEXT CHARACTER SET utf8mb4 COLLATE utf8mb4_bin,
	job_finished_at DATETIME(6),
	PRIMARY KEY (id)
)CHARSET=utf8mb4;
CREATE INDEX ix_deadpool_occurrences_due ON deadpool_occurrences (job_state, job, job_due_at);
CREATE INDEX ix_deadpool_occurrences_ended ON deadpool_occurrences (job, job_state, job_finished_at);
CREATE INDEX ix_deadpool_occurrences_held ON deadpool_occurrences (job_state, job_finished_at);
CREATE INDEX ix_deadpool_occurrences_impatient ON deadpool_occurrences (impatient);
CREATE INDEX ix_deadpool_occurrences_instant ON deadpool_occurrences (job, job_scheduled_for);
CREATE INDEX ix_deadpool_occurrences_state ON deadpool_occurrences (job, job_state, id);
CREATE TABLE deadpool_workers (
	id VARCHAR(100) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin NOT NULL,
	jobs MEDIUMTEXT CHARACTER SET utf8mb4 COLLATE utf8mb4_bin NOT NULL,
	problems MEDIUMTEXT CHARACTER SET utf8mb4 COLLATE utf8mb4_bin NOT NULL,
	started_at DATETIME(6) NOT NULL,
	expires_at DATETIME(6) NOT NULL,
	PRIMARY KEY (id)
)CHARSET=utf8mb4;
INSERT INTO deadpool_format (version) VALUES (1);
CREATE TABLE messages (
	id INTEGER NOT NULL AUTO_INCREMENT,
	account INTEGER,
	note VARCHAR(100),
	job_state VARCHAR(16) NOT NULL DEFAULT 'pending',
	job_due_at DATETIME(6) NOT NULL DEFAULT (utc_timestamp(6)),
	job_scheduled_for DATETIME(6),
	job_attempts INTEGER NOT NULL DEFAULT 0,
	job_recoveries INTEGER NOT NULL DEFAULT 0,
	job_version BIGINT NOT NULL DEFAULT 0,
	job_worker VARCHAR(100),
	job_lease_until DATETIME(6),
	job_error MEDIUMTEXT CHARACTER SET utf8mb4 COLLATE utf8mb4_bin,
	job_finished_at DATETIME(6),
	PRIMARY KEY (id)
);
CREATE INDEX ix_messages_job_due ON messages (job_state, job_due_at);
CREATE INDEX ix_messages_job_finished ON messages (job_state, job_finished_at);
CREATE INDEX ix_messages_job_tenant ON messages (job_state, account, job_due_at);
INSERT INTO deadpool_attempts (id, job, row_key, attempt, state, reason, worker, started_at, finished_at, error, trace_id, expires_at) VALUES
(1, 'Hourly', '1', 1, 'failed', 'gave_up', 'host:5706:ae41dbfc', '2030-01-07 00:00:00', '2030-01-07 00:00:00', 'GiveUp: no', NULL, NULL),
(2, 'Hourly', '3', 1, 'done', NULL, 'host:5706:ae41dbfc', '2030-01-07 01:00:00', '2030-01-07 01:00:00', NULL, NULL, NULL),
(3, 'Send', '2', 1, 'failed', 'gave_up', 'host:5706:ae41dbfc', '2030-01-07 01:00:00', '2030-01-07 01:00:00', 'GiveUp: no', NULL, '2030-02-06 01:00:00');
INSERT INTO deadpool_claims (job, tenant, bucket, claimed, claimed_at, expires_at) VALUES
('Send', '9e287f590d2dcbbf387bfb70928e621d', 52610500, 3, '2030-01-07 01:00:00', '2030-01-07 02:00:00');
INSERT INTO deadpool_jobs (name, version, paused, resumed_at, schedule, first_seen_at, planned_to, next_at, backfilled_to, limit_key, table_schema, table_name, batched, last_success_at) VALUES
('Hourly', 2, 0, NULL, 'every hour', '2030-01-07 00:00:00', '2030-01-07 01:00:00', '2030-01-07 02:00:00', NULL, NULL, NULL, NULL, 0, NULL),
('Send', 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'messages', 0, '2030-01-07 01:00:00');
INSERT INTO deadpool_limits (name) VALUES
('job:Send');
INSERT INTO deadpool_occurrences (id, job, origin, reason, payload, checkpoint, missed, missed_until, impatient, first_started_at, started_at, job_state, job_due_at, job_scheduled_for, job_attempts, job_recoveries, job_version, job_worker, job_lease_until, job_error, job_finished_at) VALUES
(1, 'Hourly', 'submit', 'gave_up', '"fail"', NULL, 0, NULL, 0, '2030-01-07 00:00:00', '2030-01-07 00:00:00', 'failed', '2030-01-07 00:00:00', '2030-01-07 00:00:00', 1, 0, 2, 'host:5706:ae41dbfc', NULL, 'GiveUp: no', '2030-01-07 00:00:00'),
(2, 'Hourly', 'submit', NULL, NULL, NULL, 0, NULL, 0, NULL, NULL, 'pending', '2030-01-07 02:00:00', '2030-01-07 02:00:00', 0, 0, 0, NULL, NULL, NULL, NULL),
(3, 'Hourly', 'schedule', NULL, NULL, NULL, 0, NULL, 0, '2030-01-07 01:00:00', '2030-01-07 01:00:00', 'done', '2030-01-07 01:00:00', '2030-01-07 01:00:00', 1, 0, 2, 'host:5706:ae41dbfc', NULL, NULL, '2030-01-07 01:00:00'),
(4, 'Hourly', 'submit', NULL, '{"export": "\\u00e9"}', '{"page": 7}', 0, NULL, 0, '2030-01-07 01:00:00', '2030-01-07 01:00:00', 'running', '2030-01-07 01:00:00', '2030-01-07 01:00:00', 1, 0, 1, 'host:5706:ae41dbfc', '2030-01-07 01:01:00', NULL, NULL);
INSERT INTO deadpool_workers (id, jobs, problems, started_at, expires_at) VALUES
('host:5706:ae41dbfc', '["Hourly", "Send"]', '[]', '2030-01-07 00:00:00', '2030-01-07 01:01:01');
INSERT INTO messages (id, account, note, job_state, job_due_at, job_scheduled_for, job_attempts, job_recoveries, job_version, job_worker, job_lease_until, job_error, job_finished_at) VALUES
(1, 7, NULL, 'done', '2030-01-07 01:00:00', '2030-01-07 01:00:00', 1, 0, 2, 'host:5706:ae41dbfc', NULL, NULL, '2030-01-07 01:00:00'),
(2, 7, 'fail', 'failed', '2030-01-07 01:00:00', '2030-01-07 01:00:00', 1, 0, 2, 'host:5706:ae41dbfc', NULL, 'GiveUp: no', '2030-01-07 01:00:00'),
(3, 7, 'slow', 'running', '2030-01-07 01:00:00', '2030-01-07 01:00:00', 1, 0, 1, 'host:5706:ae41dbfc', '2030-01-07 01:01:00', NULL, NULL),
(4, 7, NULL, 'pending', '2030-01-07 01:00:00', NULL, 0, 0, 0, NULL, NULL, NULL, NULL);

CREATE TABLE spots (
  spot VARCHAR(40) PRIMARY KEY,
  kind VARCHAR(40) NOT NULL,
  zone VARCHAR(40),
  street VARCHAR(80),
  free BOOLEAN,
  level INT,
  price DECIMAL(6, 2),
  lat DOUBLE,
  lon DOUBLE,
  internal_note TEXT,
  updated_at DATETIME(3) NOT NULL DEFAULT CURRENT_TIMESTAMP(3) ON UPDATE CURRENT_TIMESTAMP(3),
  INDEX (updated_at)
);

INSERT INTO spots VALUES
  ('s1', 'ParkingSpot', 'north', 'O''Brien Street', TRUE, 2, 2.50, 41.4036, 2.1744, 'repaint', '2026-05-01 10:00:00'),
  ('s2', 'ParkingSpot', 'south', 'Harbour Road', FALSE, -1, 1.75, 41.3758, 2.1779, NULL, '2026-05-01 10:00:00'),
  ('b1', 'LoadingBay', NULL, 'Market Square', TRUE, 0, NULL, NULL, NULL, NULL, '2026-05-02 08:30:00.250');
